"""The seam between programs and whatever runs them, in this process or behind a server."""

from collections.abc import Callable
from typing import Protocol

from forkwright.protocol.events import Event, Stats
from forkwright.protocol.operations import Operation, SessionOptions

Listener = Callable[[Event], None]
"""Called in order, on the back end's own thread, so it must neither wait nor work."""


class Channel(Protocol):
    """One session. Its methods may be called from any thread, and never wait."""

    def send(self, operation: Operation) -> None: ...

    def close(self) -> None:
        """Cancel what is left and release everything; `Ended` follows. Harmless to repeat."""


class Backend(Protocol):
    def open(self, options: SessionOptions, listener: Listener) -> Channel: ...

    def stats(self) -> Stats: ...

    def close(self) -> None:
        """End every session, and wait for that. Harmless to repeat."""
