"""The engine loop and its scheduler. They know tokens and pages, and nothing of text or of torch."""
