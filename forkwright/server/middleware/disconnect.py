"""Cancellation of requests whose client has disconnected."""

import asyncio
from contextlib import suppress

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send


class DisconnectMiddleware:
    """Reads the whole body, then runs the route as a task that is cancelled if the client disconnects."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        with suppress(ClientDisconnect):
            body = await Request(scope, receive).body()
            await self._serve_while_connected(scope, body, receive, send)

    async def _serve_while_connected(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        replay: asyncio.Queue[Message] = asyncio.Queue()
        replay.put_nowait({"type": "http.request", "body": body})
        route = asyncio.ensure_future(self._app(scope, replay.get, send))
        # With the body read, the only message that can still arrive is `http.disconnect`.
        disconnect = asyncio.ensure_future(receive())
        try:
            await asyncio.wait((route, disconnect), return_when=asyncio.FIRST_COMPLETED)
        finally:
            disconnect.cancel()
            route.cancel()
        with suppress(asyncio.CancelledError):
            await route
