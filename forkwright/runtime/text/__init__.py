"""Chat templates, tokenization and incremental detokenization."""
