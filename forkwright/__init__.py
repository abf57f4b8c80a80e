"""Forkwright: a runtime for LLM programs."""
