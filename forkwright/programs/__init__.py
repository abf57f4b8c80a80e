"""The language that users write programs in, and the client that runs them on any backend."""
