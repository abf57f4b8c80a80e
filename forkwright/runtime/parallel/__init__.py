"""Tensor and pipeline parallelism. The engine sees all the ranks as a single runner, on rank 0."""
