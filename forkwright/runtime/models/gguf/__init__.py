"""GGUF files, read as the config and the tensors of the checkpoint that llama.cpp converted."""
