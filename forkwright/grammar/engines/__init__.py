"""One matcher interface, and an adapter for each grammar engine."""
