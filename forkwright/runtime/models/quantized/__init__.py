"""Quantized checkpoints. Each format is read as `QuantizedWeight`s under a plain checkpoint's names."""
