"""The program's end of a session: it numbers requests and pairs the engine's events with them."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from forkwright.programs.shapes import Shape
from forkwright.programs.threads import promise
from forkwright.protocol.backend import Backend
from forkwright.protocol.errors import CancelledError, Error, Failure
from forkwright.protocol.events import Delta, Details, Done, Ended, Event, Failed, Usage
from forkwright.protocol.operations import Operation, Request, SessionOptions

_UNPARSED: Any = object()


@dataclass(eq=False)
class Reply:
    """The answer to one request, once it comes. A named one is a variable."""

    id: int
    name: str | None = None
    path: tuple[int, ...] = ()
    shape: Shape | None = None
    future: Future[Any] = field(default_factory=promise)
    cause: int | None = None
    """If it failed, the request that failed first."""
    _value: Any = _UNPARSED
    _parsing: threading.Lock = field(default_factory=threading.Lock)

    def value(self) -> Any:
        """Wait for it. Parsing runs users' validators, so it is done once, off the engine's thread."""
        details: Details = self.future.result()
        with self._parsing:
            if self._value is _UNPARSED:
                self._value = self.shape.parse(details.text) if self.shape else details.text
        return self._value

    def has_value(self) -> bool:
        try:
            self.value()
        except Exception:
            return False
        return True


Watcher = Callable[[Reply, Delta | None], None]
"""Told of each piece of a reply's text, and then, with None, that the reply has its value."""


class Link:
    def __init__(self, backend: Backend, options: SessionOptions, watcher: Watcher | None = None) -> None:
        self.numbers = count(1)
        """For states and requests alike."""
        self.aborted: Future[Error] = promise()
        self.ended: Future[Usage] = promise()
        self._watcher = watcher
        self._awaited: dict[int, Reply] = {}
        self._lock = threading.Lock()
        self._failure: Failure | None = None
        self._channel = backend.open(options, self._receive)

    def send(self, operation: Operation) -> None:
        self._channel.send(operation)

    def ask(self, request: Request, reply: Reply) -> Reply:
        with self._lock:
            if not (failure := self._failure):
                self._awaited[request.id] = reply
        if failure:
            reply.future.set_exception(failure.error())
        else:
            self.send(request)
        return reply

    def close(self, error: Error | None = None) -> None:
        """End the session. Whatever waits for it, now or later, gets the error."""
        self._fail_all(Failure.of(error or CancelledError("The program has ended")))
        self._channel.close()

    def _fail_all(self, failure: Failure) -> None:
        with self._lock:
            if self._failure:
                return
            self._failure, awaited, self._awaited = failure, self._awaited, {}
        self.aborted.set_result(failure.error())
        for reply in awaited.values():
            reply.future.set_exception(failure.error())

    def _receive(self, event: Event) -> None:
        if isinstance(event, Ended):
            self._fail_all(event.failure or Failure.of(CancelledError("The program has ended")))
            self.ended.set_result(event.usage)
            return
        with self._lock:
            is_last = isinstance(event, Done | Failed)
            reply = self._awaited.pop(event.id, None) if is_last else self._awaited.get(event.id)
        if reply:
            self._deliver(reply, event)

    def _deliver(self, reply: Reply, event: Event) -> None:
        # The watcher hears first, so a stream's events are in place before the body can move on.
        match event:
            case Delta() if self._watcher:
                self._watcher(reply, event)
            case Done(outcome=outcome):
                if self._watcher and isinstance(outcome, Details):
                    self._watcher(reply, None)
                reply.future.set_result(outcome)
            case Failed(failure=failure, cause=cause):
                reply.cause = cause
                reply.future.set_exception(failure.error())
