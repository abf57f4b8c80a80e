"""The queue of commands to be posted to the server."""

import threading
import time
from collections import deque

_QUIET_SECONDS = 0.0005
_MAX_PAUSES = 20


class Outbox:
    """A queue of encoded commands, with any number of producer threads and one consumer."""

    def __init__(self, max_body_bytes: int) -> None:
        self._max_body_bytes = max_body_bytes
        self._commands: deque[bytes] = deque()
        self._wakeup = threading.Event()
        self._close_lock = threading.Lock()
        self._is_closed = False

    @property
    def is_drained(self) -> bool:
        with self._close_lock:
            return self._is_closed and not self._commands

    def fits(self, command: bytes) -> bool:
        return len(command) + len(b"[]") <= self._max_body_bytes

    def put(self, command: bytes) -> None:
        if not self._is_closed:
            self._commands.append(command)
            self._wakeup.set()

    def close(self, last: bytes) -> None:
        """Queue the last command and close atomically, since a later post would find the lease gone."""
        with self._close_lock:
            self.put(last)
            self._is_closed = True

    def take(self, timeout: float) -> bytes:
        """Return a JSON list of as many commands as fit in a body.

        If none arrives within `timeout` the list is empty, and serves as a heartbeat.
        """
        if not self._commands:
            self._wakeup.wait(timeout)
        self._wait_for_burst_end()
        self._wakeup.clear()
        taken, size = [], len(b"[")
        while self._commands and (size := size + len(self._commands[0]) + 1) <= self._max_body_bytes:
            taken.append(self._commands.popleft())
        return b"[" + b",".join(taken) + b"]"

    def _wait_for_burst_end(self) -> None:
        """Wait briefly until commands stop arriving, so that a fork's branches join the same engine step."""
        for _ in range(_MAX_PAUSES):
            count = len(self._commands)
            time.sleep(_QUIET_SECONDS)
            if len(self._commands) == count:
                return
