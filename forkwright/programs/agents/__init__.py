"""The agent loop and its tool calls. Both run in the program's process."""
