"""Refuses new sessions when the queue is full or the server is stopping. Those that have begun go on."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from forkwright.protocol.errors import CancelledError, OverloadError
from forkwright.protocol.events import Done, Ended, Event, Failed
from forkwright.server.telemetry.observers import ModelCall


class Admission:
    def __init__(self, max_queue: int) -> None:
        self.is_draining = False
        self._max_queue = max_queue
        self._tickets: set[Ticket] = set()
        self._lock = threading.Lock()

    @property
    def sessions(self) -> int:
        return len(self._tickets)

    def admit(self) -> "Ticket":
        if self.is_draining:
            raise CancelledError("The server is shutting down")
        with self._lock:
            # A session between calls keeps one place, since it is about to need it.
            if sum(len(ticket.calls) or 1 for ticket in self._tickets) >= self._max_queue:
                raise OverloadError(
                    f"The server's queue is full ({self._max_queue} calls): try again shortly"
                )
            self._tickets.add(ticket := Ticket(self._leave))
        return ticket

    def _leave(self, ticket: "Ticket") -> None:
        with self._lock:
            self._tickets.discard(ticket)


@dataclass(eq=False)
class Ticket:
    leave: Callable[["Ticket"], None]
    calls: set[int] = field(default_factory=set)

    def asked(self, call: ModelCall) -> None:
        self.calls.add(call.id)

    def heard(self, event: Event) -> None:
        if isinstance(event, Done | Failed):
            self.calls.discard(event.id)
        elif isinstance(event, Ended):
            self.leave(self)
