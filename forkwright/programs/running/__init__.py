"""The ways to run a program: once, as a stream of events, or over many inputs."""
