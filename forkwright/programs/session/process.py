"""Detects that an object was inherited by a forked process, where the threads that it waits for are gone."""

import os

from forkwright.protocol.errors import EngineError


class OwnerProcess:
    """The process that created an object. Check it before taking a lock, which may be held since the fork."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._id = os.getpid()

    @property
    def is_current(self) -> bool:
        return os.getpid() == self._id

    def check(self) -> None:
        if not self.is_current:
            raise EngineError(
                f"{self._what} cannot be used in a forked process, which does not inherit its threads. "
                "Open a new one in this process"
            )
