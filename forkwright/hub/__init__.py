"""Finds a model's files and loads its tokenizer, for both the grammar compiler and the runtime."""
