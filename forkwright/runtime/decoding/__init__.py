"""The engine's jobs: generation, option scoring and beam search."""
