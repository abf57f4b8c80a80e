"""The limit on the size of a request's body.

Starlette's `max_body_size` is not used. When `Content-Length` is over the limit it replaces the application's
JSON error with plain text, and it does not wait for a client that is still sending.
"""

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from forkwright.protocol.errors import TooLargeError
from forkwright.server.middleware.upload import Upload


class BodyLimitMiddleware:
    """Responds 413 as soon as the declared length, or the bytes received so far, exceed `max_bytes`.

    It must wrap `DisconnectMiddleware`, which reads the body before a route can start its response.
    """

    def __init__(self, app: ASGIApp, max_bytes: int) -> None:
        self._app = app
        self._max_bytes = max_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        upload = Upload(scope, receive)

        async def receive_within_limit() -> Message:
            message = await upload.receive()
            self._check_size(upload.received_bytes)
            return message

        try:
            self._check_size(int(Headers(scope=scope).get("content-length", 0)))
            await self._app(scope, receive_within_limit, send)
        except TooLargeError as error:
            await upload.reject(error, send)

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise TooLargeError(f"The body is larger than the limit of {self._max_bytes} bytes")
