"""What programs, the runtime and the server exchange."""
