"""Checks that run before a route: the API key, the body's size, client disconnects and admission control."""
