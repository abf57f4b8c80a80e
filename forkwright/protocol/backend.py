"""The interface between programs and the engine that runs them, in this process or on a server."""

from collections.abc import Callable
from typing import Protocol

from forkwright.protocol.events import Event, Stats
from forkwright.protocol.operations import Operation, SessionOptions

Listener = Callable[[Event], None]
"""Receives a session's events in order, on the backend's thread, so it must return quickly."""


class Channel(Protocol):
    """One session. Its methods may be called from any thread, and never block."""

    def send(self, operation: Operation) -> None: ...

    def close(self) -> None:
        """Cancel pending work and release the session's pages; `Ended` follows. Idempotent."""


class Backend(Protocol):
    def open(self, options: SessionOptions, listener: Listener) -> Channel: ...

    def stats(self) -> Stats: ...

    def close(self) -> None:
        """End every session, and wait until they have ended. Idempotent."""
