"""`forkwright chat`."""
