"""Commands on their way to the server."""

import threading
import time
from collections import deque

_QUIET_SECONDS = 0.0005
_MOST_PAUSES = 20


class Outbox:
    """Any thread may put. One thread takes."""

    def __init__(self, max_body_bytes: int) -> None:
        self._max_body_bytes = max_body_bytes
        self._commands: deque[bytes] = deque()
        self._bell = threading.Event()
        self._closing = threading.Lock()
        self._is_closed = False

    @property
    def is_spent(self) -> bool:
        with self._closing:
            return self._is_closed and not self._commands

    def fits(self, command: bytes) -> bool:
        return len(command) + len(b"[]") <= self._max_body_bytes

    def put(self, command: bytes) -> None:
        if not self._is_closed:
            self._commands.append(command)
            self._bell.set()

    def close(self, last: bytes) -> None:
        """In one move, since anything posted after the last command would find the lease gone."""
        with self._closing:
            self.put(last)
            self._is_closed = True

    def take(self, patience: float) -> bytes:
        """A JSON list of as many commands as fit in a body, which is empty if none came in time."""
        if not self._commands:
            self._bell.wait(patience)
        self._let_burst_end()
        self._bell.clear()
        taken, size = [], len(b"[")
        while self._commands and (size := size + len(self._commands[0]) + 1) <= self._max_body_bytes:
            taken.append(self._commands.popleft())
        return b"[" + b",".join(taken) + b"]"

    def _let_burst_end(self) -> None:
        """A fork's branches then arrive together, and join the same step."""
        for _ in range(_MOST_PAUSES):
            count = len(self._commands)
            time.sleep(_QUIET_SECONDS)
            if len(self._commands) == count:
                return
