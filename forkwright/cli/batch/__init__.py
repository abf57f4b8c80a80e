"""`forkwright run` and `forkwright extract`: a program over the rows of a file."""
