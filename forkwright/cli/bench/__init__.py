"""`forkwright bench`: the same workloads on this engine, on a server and on transformers."""
