"""Quantized checkpoints. Each format is made to look like a plain one, whose weights read as `Groups`."""
