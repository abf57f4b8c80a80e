"""Running a call for a request, and answering whole or as a stream."""

import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from forkwright.programs.program import program
from forkwright.programs.results import Event, Result
from forkwright.programs.running.execution import Execution
from forkwright.programs.running.streaming import astream
from forkwright.programs.schemas.data import to_data
from forkwright.programs.session.settings import RunSettings
from forkwright.programs.state import Call, State
from forkwright.protocol.backend import Backend
from forkwright.protocol.errors import EngineError, Error, InputError
from forkwright.server.wire import EventStream, event, json_response

logger = logging.getLogger("forkwright")


async def answer(backend: Backend, call: Call[Any], options: dict[str, Any]) -> Response:
    stream = options.pop("stream", False)
    if not isinstance(stream, bool):
        raise InputError(f"stream must be true or false, not {stream!r:.60}")
    settings = RunSettings.of(options, stream=stream)
    if stream:
        return _Stream(astream(backend, _served(call), settings))
    return json_response(_whole(await Execution(backend, _served(call), settings).arun()))


@program
async def _served(s: State, call: Call[Any]) -> Any:
    """A fault in the program's own code is the server's. Even an exit ends this request only."""
    try:
        value = await call._arun(s)
    except Error:
        raise
    except (Exception, SystemExit) as error:
        logger.exception("A program failed")
        raise EngineError(f"The program raised {type(error).__name__}: {error!s:.300}") from None
    try:
        return to_data(value)
    except Error as error:
        raise EngineError(str(error)) from None


class _Stream(Response):
    """The headers wait for the first event, so that whatever fails before it gets its own status."""

    def __init__(self, events: AsyncGenerator[Event, None]) -> None:
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._events):
            await EventStream(self._chunks(await anext(self._events)))(scope, receive, send)

    async def _chunks(self, first: Event) -> AsyncGenerator[bytes, None]:
        yield event(_told(first))
        async for later in self._events:
            yield event(_told(later))


def _told(one: Event) -> dict[str, Any]:
    if isinstance(one, Result):
        return {"kind": one.kind, **_whole(one)}
    return {
        "kind": one.kind,
        "branch": one.branch,
        "name": one.name,
        "text": one.text,
        "value": to_data(one.value),
    }


def _whole(result: Result[Any]) -> dict[str, Any]:
    return {"value": result.value, "variables": to_data(result.variables), "usage": result.usage}
