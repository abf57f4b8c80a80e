"""The engine and all around it: sessions, scheduling, decoding, text and models."""
