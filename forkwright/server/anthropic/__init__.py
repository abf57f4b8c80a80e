"""Anthropic's Messages API."""

from starlette.routing import Route

from forkwright.server.anthropic.messages import count_tokens, create_message

routes = [
    Route("/v1/messages", create_message, methods=["POST"]),
    Route("/v1/messages/count_tokens", count_tokens, methods=["POST"]),
]
