"""The engine: sessions, scheduling, generation and models."""
