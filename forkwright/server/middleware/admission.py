"""Rejects new sessions when the queue is full or the server is draining. Admitted sessions continue."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from forkwright.protocol.errors import CancelledError, OverloadError
from forkwright.protocol.events import Done, Ended, Event, Failed
from forkwright.server.telemetry.observers import ModelCall, SessionObserver


class AdmissionControl:
    def __init__(self, max_queue: int) -> None:
        self.is_draining = False
        self._max_queue = max_queue
        self._admitted: set[_AdmittedSession] = set()
        self._lock = threading.Lock()

    @property
    def sessions(self) -> int:
        return len(self._admitted)

    def admit(self) -> SessionObserver:
        if self.is_draining:
            raise CancelledError("The server is shutting down")
        with self._lock:
            # A session between calls counts as one call, since it is about to make another.
            if sum(len(session.calls) or 1 for session in self._admitted) >= self._max_queue:
                raise OverloadError(
                    f"The server's queue is full ({self._max_queue} calls): try again shortly"
                )
            self._admitted.add(session := _AdmittedSession(self._release))
        return session

    def _release(self, session: "_AdmittedSession") -> None:
        with self._lock:
            self._admitted.discard(session)


@dataclass(eq=False)
class _AdmittedSession:
    """Tracks a session's open model calls, and releases its place in the queue when it ends."""

    release: Callable[["_AdmittedSession"], None]
    calls: set[int] = field(default_factory=set)

    def on_call(self, call: ModelCall) -> None:
        self.calls.add(call.id)

    def on_event(self, event: Event) -> None:
        if isinstance(event, Done | Failed):
            self.calls.discard(event.id)
        elif isinstance(event, Ended):
            self.release(self)
