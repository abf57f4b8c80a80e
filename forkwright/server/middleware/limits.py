"""What every request passes on its way to a route: the API key, the size limit, a watch on its client."""

import asyncio
import secrets
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from forkwright.protocol.errors import AuthenticationError, Error, TooLargeError
from forkwright.server.service import Service
from forkwright.server.wire import error_response

LINGER_SECONDS = 5
"""Closing on a client that is still sending would reset the connection, and lose it the refusal."""


class Doorway:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._key = service.api_key
        self._max_bytes = service.limits.max_body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers, upload = Headers(scope=scope), _Upload(receive)
        with suppress(ClientDisconnect):
            try:
                if scope["path"] != "/health":
                    self._check_key(headers.get("authorization", ""))
                self._check_size(int(headers.get("content-length", 0)))
                body = await self._read(upload)
            except Error as error:
                await _refuse(error, upload, send)
            else:
                await self._serve_while_connected(scope, body, receive, send)

    def _check_key(self, authorization: str) -> None:
        scheme, _, given = authorization.encode("latin-1").partition(b" ")
        if self._key and not (
            scheme.lower() == b"bearer" and secrets.compare_digest(given, self._key.encode())
        ):
            raise AuthenticationError("This server needs its API key, as 'Authorization: Bearer KEY'")

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise TooLargeError(f"The body is larger than the limit of {self._max_bytes} bytes")

    async def _read(self, upload: "_Upload") -> bytes:
        body = bytearray()
        while not upload.is_over:
            body += await upload.next_piece()
            self._check_size(len(body))
        return bytes(body)

    async def _serve_while_connected(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        replay: asyncio.Queue[Message] = asyncio.Queue()
        replay.put_nowait({"type": "http.request", "body": body})
        route = asyncio.ensure_future(self._app(scope, replay.get, send))
        # With the body read, the only message that can still come is the end of the connection.
        departure = asyncio.ensure_future(receive())
        try:
            await asyncio.wait((route, departure), return_when=asyncio.FIRST_COMPLETED)
        finally:
            departure.cancel()
            route.cancel()
        with suppress(asyncio.CancelledError):
            await route


class _Upload:
    def __init__(self, receive: Receive) -> None:
        self.is_over = False
        self._receive = receive

    async def next_piece(self) -> bytes:
        message = await self._receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        self.is_over = not message.get("more_body")
        piece: bytes = message.get("body", b"")
        return piece


async def _refuse(error: Error, upload: _Upload, send: Send) -> None:
    response = error_response(error)
    await send(
        {"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers}
    )
    await send({"type": "http.response.body", "body": response.body, "more_body": True})
    with suppress(TimeoutError):
        async with asyncio.timeout(LINGER_SECONDS):
            while not upload.is_over:
                await upload.next_piece()
    await send({"type": "http.response.body"})
