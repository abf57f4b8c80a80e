"""Runs a program for a request, and responds with its result or with a stream of its events."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from forkwright.programs.images import without_paths
from forkwright.programs.isolation import is_interruption
from forkwright.programs.program import program
from forkwright.programs.results import Event, Result
from forkwright.programs.running.execution import Execution
from forkwright.programs.running.streaming import astream
from forkwright.programs.schemas.data import to_data
from forkwright.programs.session.settings import RunSettings
from forkwright.programs.state import Call, State
from forkwright.protocol.backend import Backend
from forkwright.protocol.errors import EngineError, Error, InputError
from forkwright.server.wire import EventStream, encode_event, field_details, json_response

logger = logging.getLogger("forkwright")


async def respond(backend: Backend, call: Call[Any], options: dict[str, Any]) -> Response:
    stream, has_trace = _switch(options, "stream"), _switch(options, "trace")
    settings = RunSettings.of(options, stream=stream)
    if stream:
        return _ProgramStream(astream(backend, _as_data(call), settings), has_trace)
    with as_server_error():
        result = await Execution(backend, _as_data(call), settings).arun()
        return json_response(await _result_json(result, has_trace))


def _switch(options: dict[str, Any], name: str) -> bool:
    if not isinstance(value := options.pop(name, False), bool):
        raise InputError(f"{name} must be true or false, not {value!r:.60}")
    return value


@contextmanager
def as_server_error() -> Iterator[None]:
    """Turns whatever a program's own code raises, even `SystemExit`, into a 500 for this request only."""
    try:
        yield
    except BaseException as error:
        if isinstance(error, Error) or is_interruption(error):
            raise
        logger.exception("A program failed")
        raise EngineError(f"The program raised {type(error).__name__}: {error!s:.300}") from None


def _as_data(call: Call[Any]) -> Call[Any]:
    """The same call, with its value as JSON data."""

    async def run(s: State) -> Any:
        with as_server_error(), without_paths():
            value = await call._arun(s)
        try:
            return to_data(value)
        except Error as error:
            raise EngineError(str(error)) from None

    run.__name__ = getattr(call._body, "__name__", "program")  # The title of its trace.
    return program(run)()


class _ProgramStream(Response):
    """Streams a program's events. Headers wait for the first, so an earlier error gets its own status."""

    def __init__(self, events: AsyncGenerator[Event, None], has_trace: bool) -> None:
        self._events = events
        self._has_trace = has_trace

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._events):
            await EventStream(self._chunks(await self._next_chunk()))(scope, receive, send)

    async def _chunks(self, chunk: bytes) -> AsyncGenerator[bytes, None]:
        while chunk:
            yield chunk
            chunk = await self._next_chunk()

    async def _next_chunk(self) -> bytes:
        """Empty after the last event."""
        with as_server_error():
            event = await anext(self._events, None)
            if isinstance(event, Result):
                return encode_event({"kind": event.kind, **await _result_json(event, self._has_trace)})
            return encode_event(_event_json(event)) if event else b""


def _event_json(event: Event) -> dict[str, Any]:
    return {
        "kind": event.kind,
        "branch": event.branch,
        "name": event.name,
        "text": event.text,
        "value": to_data(event.value),
    }


async def _result_json(result: Result[Any], has_trace: bool) -> dict[str, Any]:
    variables = result.variables
    details = {name: found for name in variables if (found := field_details(result.details(name)))}
    body = {"value": result.value, "variables": to_data(variables), "usage": result.usage}
    if has_trace:
        body["trace"] = await asyncio.to_thread(lambda: result.trace.html())
    return body | ({"details": details} if details else {})
