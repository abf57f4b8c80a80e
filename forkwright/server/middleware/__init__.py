"""Checks that run before a route: origin, API key, body size, client disconnects and admission control."""
