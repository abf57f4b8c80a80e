"""The client's end of a session: it numbers requests, and routes the engine's events to them."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

from forkwright.programs.isolation import isolated
from forkwright.programs.schemas.value_types import ValueType
from forkwright.programs.session.process import OwnerProcess
from forkwright.programs.session.threads import promise
from forkwright.protocol.backend import Backend
from forkwright.protocol.errors import CancelledError, Error, Failure
from forkwright.protocol.events import Delta, Details, Done, Ended, Event, Failed, ToolRun, Traced, Usage
from forkwright.protocol.operations import Operation, Request, SessionOptions

_UNPARSED: Any = object()


@dataclass(eq=False)
class PendingResult:
    """The future result of one request. A named one is a variable."""

    id: int
    state: int
    name: str | None = None
    path: tuple[int, ...] = ()
    value_type: ValueType | None = None
    future: Future[Any] = field(default_factory=promise)
    owner: "PendingResult | None" = None
    """The agent's result, if this request is one of an agent's steps."""
    cause: int | None = None
    """After a failure, the id of the request that failed first."""
    _value: Any = _UNPARSED
    _parsing: threading.Lock = field(default_factory=threading.Lock)

    def value(self) -> Any:
        """Wait for the value. Parsing runs users' validators, so it is done once, off the engine's thread."""
        details: Details = self.future.result()
        with self._parsing, isolated():
            if self._value is _UNPARSED:
                self._value = self.value_type.parse(details.text) if self.value_type else details.text
        return self._value

    def has_value(self) -> bool:
        try:
            self.value()
        except Exception:
            return False
        return True


Progress = Delta | ToolRun | None
ProgressCallback = Callable[[PendingResult, Progress], None]
"""Called with each text delta and tool run of a result, then with None when the result is complete."""


class TraceEntry(NamedTuple):
    """One recorded event of a run. A `Trace` is built from these."""

    at: float
    """Seconds since the program began."""
    pending: PendingResult
    event: Traced | ToolRun | Failure


class ClientSession:
    def __init__(
        self, backend: Backend, options: SessionOptions, on_progress: ProgressCallback | None = None
    ) -> None:
        self.backend = backend
        self.options = options
        self.numbers = count(1)
        """The source of both state numbers and request ids."""
        self.aborted: Future[Error] = promise()
        self.ended: Future[Usage] = promise()
        self.trace_entries: list[TraceEntry] = []
        self._started_at = time.perf_counter()
        self._on_progress = on_progress
        self._pending: dict[int, PendingResult] = {}
        self._blocking_callbacks: dict[int, Callable[[], None]] = {}
        self._lock = threading.Lock()
        self._failure: Failure | None = None
        self._process = OwnerProcess("A state")
        self._channel = backend.open(options, self._receive)

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked process's copy of the session. Ending it is then left to the parent."""
        return not self._process.is_current

    def check_process(self) -> None:
        """Raise in a forked process, unless the session had ended by the fork and so has all its results."""
        if not self._failure:
            self._process.check()

    def send(self, operation: Operation) -> None:
        if not self.is_inherited:
            self._channel.send(operation)

    def submit(self, request: Request, pending: PendingResult) -> PendingResult:
        if self._register(pending):
            self.send(request)
        return pending

    def register_local(self, pending: PendingResult, on_blocking: Callable[[], None]) -> None:
        """Register a result that the client will `resolve` itself, such as an agent's.

        Until then, `on_blocking` is called whenever the program is about to block.
        """
        self._blocking_callbacks[pending.id] = on_blocking
        self._register(pending)

    def resolve(self, pending: PendingResult, outcome: Details | BaseException) -> None:
        del self._blocking_callbacks[pending.id]
        if isinstance(outcome, Details):
            self._receive(Done(pending.id, outcome))
        elif self._take(pending.id):
            pending.future.set_exception(outcome)

    def complete(self, pending: PendingResult, details: Details) -> None:
        """Give a result that no request stands behind its outcome, with the events that one would have."""
        if self._register(pending):
            self._receive(Traced(pending.id, [], 0.0, 0.0, 0.0))
            self._receive(Done(pending.id, details))

    def notify_blocking(self) -> None:
        """Tell running agents that the calling thread is about to block."""
        for callback in list(self._blocking_callbacks.values()):
            callback()

    def record(
        self, pending: PendingResult, event: Traced | ToolRun | Failure, seconds_ago: float = 0.0
    ) -> None:
        if self.options.trace:
            at = time.perf_counter() - self._started_at - seconds_ago
            self.trace_entries.append(TraceEntry(at, pending, event))

    def notify(self, pending: PendingResult, progress: Progress) -> None:
        if self._on_progress:
            self._on_progress(pending, progress)

    def close(self, error: Error | None = None) -> None:
        """End the session. Pending results, and any that are requested later, fail with `error`."""
        if not self.is_inherited:
            self._fail_all(Failure.of(error or CancelledError("The program has ended")))
            self._channel.close()

    def _register(self, pending: PendingResult) -> bool:
        with self._lock:
            if not (failure := self._failure):
                self._pending[pending.id] = pending
        if failure:
            pending.future.set_exception(failure.error())
        return not failure

    def _take(self, number: int) -> PendingResult | None:
        with self._lock:
            return self._pending.pop(number, None)

    def _fail_all(self, failure: Failure) -> None:
        with self._lock:
            if self._failure:
                return
            self._failure, pending_results, self._pending = failure, self._pending, {}
        self.aborted.set_result(failure.error())
        for pending in pending_results.values():
            pending.future.set_exception(failure.error())

    def _receive(self, event: Event) -> None:
        if isinstance(event, Ended):
            self._fail_all(event.failure or Failure.of(CancelledError("The program has ended")))
            self.ended.set_result(event.usage)
            return
        is_final = isinstance(event, Done | Failed)
        if pending := self._take(event.id) if is_final else self._pending.get(event.id):
            self._deliver(pending, event)

    def _deliver(self, pending: PendingResult, event: Event) -> None:
        # Notify before resolving the future, so that stream events are queued before the program resumes.
        match event:
            case Delta():
                self.notify(pending.owner or pending, event)
            case Traced():
                self.record(pending, event)
            case Done(outcome=outcome):
                try:
                    if isinstance(outcome, Details) and not pending.owner:
                        self.notify(pending, None)
                finally:  # It is no longer registered, so the session's end would not resolve it.
                    pending.future.set_result(outcome)
            case Failed(failure=failure, cause=cause):
                pending.cause = cause
                self.record(pending, failure)
                pending.future.set_exception(failure.error())
