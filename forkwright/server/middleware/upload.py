"""Rejecting a request whose client may still be sending its body."""

import asyncio
from contextlib import suppress

from starlette.types import Message, Receive, Scope, Send

from forkwright.server.wire import error_response

LINGER_SECONDS = 5
"""How long the rest of a rejected body is read and discarded."""


class Upload:
    """Wraps an ASGI `receive`, and tracks how much of the request's body has arrived."""

    def __init__(self, scope: Scope, receive: Receive) -> None:
        self.received_bytes = 0
        self._is_complete = False
        self._scope = scope
        self._receive = receive

    async def receive(self) -> Message:
        message = await self._receive()
        self.received_bytes += len(message.get("body", b""))
        self._is_complete = not message.get("more_body")
        return message

    async def reject(self, error: Exception, send: Send) -> None:
        """Sends the error at once, but ends the response only after discarding the rest of the body.

        Closing on a client that is still sending would reset the connection before it had read the error.
        """
        response = error_response(error, self._scope)
        await send(
            {"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers}
        )
        await send({"type": "http.response.body", "body": response.body, "more_body": True})
        with suppress(TimeoutError):
            async with asyncio.timeout(LINGER_SECONDS):
                while not self._is_complete:
                    await self.receive()
        await send({"type": "http.response.body"})
