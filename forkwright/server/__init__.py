"""The HTTP server: OpenAI's routes, program routes, health checks and metrics, over any `Backend`."""
