"""The engine's side of a program: its branches, and the requests that they turn into jobs."""
