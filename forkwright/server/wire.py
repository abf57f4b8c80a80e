"""Parsing of JSON requests, and encoding of JSON responses and server-sent events.

Middleware limits a body's size before a route reads it, and cancels the route's task if the client
disconnects. So a route must release its resources in a `finally` block, or through its `EventStream`.
"""

import asyncio
import logging
import re
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial
from typing import Any, TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from forkwright.protocol.errors import Error
from forkwright.protocol.events import Details
from forkwright.server.errors import anthropic_status_and_body, is_anthropic, status_and_body
from forkwright.server.parsing import decode_body
from forkwright.server.service import service_of

T = TypeVar("T")
Json = dict[str, Any]

logger = logging.getLogger("forkwright")

_LARGE_BODY_BYTES = 2**18
_LINE_BREAKS = re.compile("\x85|\u2028|\u2029".encode())
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


async def read_json(request: Request, shape: type[T], *, limit_structure: bool = True) -> T:
    """The body as a msgspec type, or an `InputError` that says what is wrong with it."""
    body, limits = await request.body(), service_of(request).limits if limit_structure else None
    return await offload_if(len(body) > _LARGE_BODY_BYTES, partial(decode_body, body, shape, limits))


async def offload_if(is_long: bool, work: Callable[[], T]) -> T:
    """Runs long work on a thread, so that other streams go on. Short work is not worth the handover."""
    return await asyncio.to_thread(work) if is_long else work()


def json_response(value: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")


def field_details(details: Details) -> dict[str, Any]:
    """The confidence of a value and of its fields, if it has any."""
    fields = {pointer: msgspec.structs.asdict(each) for pointer, each in details.fields.items()}
    return {"confidence": details.confidence, "fields": fields} if fields else {}


def error_response(error: BaseException, scope: Scope) -> Response:
    status, body = (anthropic_status_and_body if is_anthropic(scope["path"]) else status_and_body)(error)
    response = json_response(body, status)
    response.headers.update(getattr(error, "headers", None) or _ERROR_HEADERS.get(status, {}))
    return response


def encode_event(value: object) -> bytes:
    """One server-sent event. Encoded JSON has no line breaks, so no text can end the event early.

    Unicode's own are escaped too, since clients such as httpx split lines at them.
    """
    data = _LINE_BREAKS.sub(lambda found: b"\\u%04x" % ord(found[0].decode()), msgspec.json.encode(value))
    return b"data: " + data + b"\n\n"


def encode_named_event(value: Json) -> bytes:
    """An event that is named after its `type`."""
    return f"event: {value['type']}\n".encode() + encode_event(value)


def _encode_error(error: Exception) -> bytes:
    return encode_event(status_and_body(error)[1])


class EventStream(Response):
    """A response of server-sent events, sent as they are yielded. An exception becomes the last event.

    `close` is called however the response ends, even if that is before the generator has started.
    """

    media_type = "text/event-stream"

    def __init__(
        self,
        chunks: AsyncGenerator[bytes, Any],
        close: Callable[[], object] = lambda: None,
        encode_error: Callable[[Exception], bytes] = _encode_error,
    ) -> None:
        self.status_code = 200
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
        self._chunks = chunks
        self._close = close
        self._encode_error = encode_error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            last = await self._send_chunks(send)
        finally:
            self._close()
        await send({"type": "http.response.body", "body": last})

    async def _send_chunks(self, send: Send) -> bytes:
        try:
            async with aclosing(self._chunks):
                async for chunk in self._chunks:
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
        except Exception as error:
            if not isinstance(error, Error):
                logger.exception("A stream failed")
            return self._encode_error(error)
        return b""
