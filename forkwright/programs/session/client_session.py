"""The program's end of a session: it numbers requests and pairs the engine's events with them."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

from forkwright.programs.schemas.value_types import ValueType
from forkwright.programs.session.threads import promise
from forkwright.protocol.backend import Backend
from forkwright.protocol.errors import CancelledError, Error, Failure
from forkwright.protocol.events import Delta, Details, Done, Ended, Event, Failed, ToolRun, Traced, Usage
from forkwright.protocol.operations import Operation, Request, SessionOptions

_UNPARSED: Any = object()


@dataclass(eq=False)
class PendingResult:
    """The answer to one request, once it comes. A named one is a variable."""

    id: int
    state: int
    name: str | None = None
    path: tuple[int, ...] = ()
    shape: ValueType | None = None
    future: Future[Any] = field(default_factory=promise)
    owner: "PendingResult | None" = None
    """The agent's variable, if this is one of its steps."""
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


Progress = Delta | ToolRun | None
Watcher = Callable[[PendingResult, Progress], None]
"""Told of each piece of a reply's text and each tool that it runs; then, with None, that it has its value."""


class TraceEntry(NamedTuple):
    """One line of a program's journal, from which its trace is drawn."""

    at: float
    """Seconds since the program began."""
    reply: PendingResult
    news: Traced | ToolRun | Failure


class ClientSession:
    def __init__(self, backend: Backend, options: SessionOptions, watcher: Watcher | None = None) -> None:
        self.options = options
        self.numbers = count(1)
        """For states and requests alike."""
        self.aborted: Future[Error] = promise()
        self.ended: Future[Usage] = promise()
        self.journal: list[TraceEntry] = []
        self._began = time.perf_counter()
        self._watcher = watcher
        self._awaited: dict[int, PendingResult] = {}
        self._wait_hooks: dict[int, Callable[[], None]] = {}
        self._lock = threading.Lock()
        self._failure: Failure | None = None
        self._channel = backend.open(options, self._receive)

    def send(self, operation: Operation) -> None:
        self._channel.send(operation)

    def ask(self, request: Request, reply: PendingResult) -> PendingResult:
        if self._await(reply):
            self.send(request)
        return reply

    def expect(self, reply: PendingResult, on_wait: Callable[[], None]) -> None:
        """A reply that the client will `settle` itself. Until then `on_wait` hears of every wait."""
        self._wait_hooks[reply.id] = on_wait
        self._await(reply)

    def settle(self, reply: PendingResult, outcome: Details | BaseException) -> None:
        del self._wait_hooks[reply.id]
        if isinstance(outcome, Details):
            self._receive(Done(reply.id, outcome))
        elif self._take(reply.id):
            reply.future.set_exception(outcome)

    def note_wait(self) -> None:
        for hook in list(self._wait_hooks.values()):
            hook()

    def record(
        self, reply: PendingResult, news: Traced | ToolRun | Failure, seconds_ago: float = 0.0
    ) -> None:
        if self.options.trace:
            self.journal.append(TraceEntry(time.perf_counter() - self._began - seconds_ago, reply, news))

    def tell(self, reply: PendingResult, progress: Progress) -> None:
        if self._watcher:
            self._watcher(reply, progress)

    def close(self, error: Error | None = None) -> None:
        """End the session. Whatever waits for it, now or later, gets the error."""
        self._fail_all(Failure.of(error or CancelledError("The program has ended")))
        self._channel.close()

    def _await(self, reply: PendingResult) -> bool:
        with self._lock:
            if not (failure := self._failure):
                self._awaited[reply.id] = reply
        if failure:
            reply.future.set_exception(failure.error())
        return not failure

    def _take(self, number: int) -> PendingResult | None:
        with self._lock:
            return self._awaited.pop(number, None)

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
        elif (
            reply := self._take(event.id) if isinstance(event, Done | Failed) else self._awaited.get(event.id)
        ):
            self._deliver(reply, event)

    def _deliver(self, reply: PendingResult, event: Event) -> None:
        # The watcher hears first, so a stream's events are in place before the body can move on.
        match event:
            case Delta():
                self.tell(reply.owner or reply, event)
            case Traced():
                self.record(reply, event)
            case Done(outcome=outcome):
                if isinstance(outcome, Details) and not reply.owner:
                    self.tell(reply, None)
                reply.future.set_result(outcome)
            case Failed(failure=failure, cause=cause):
                reply.cause = cause
                self.record(reply, failure)
                reply.future.set_exception(failure.error())
