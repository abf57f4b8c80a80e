"""The HTTP server: OpenAI's routes, program routes and what operators need, over any `Backend`."""
