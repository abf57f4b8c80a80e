"""From a model's name to its files and its tokenizer, which grammars need as much as the runtime does."""
