"""The values that nobody has read yet, so that no failure goes unnoticed."""

from concurrent.futures import Future
from operator import attrgetter
from typing import Any

from forkwright.programs.session.client_session import ClientSession, PendingResult


class UnreadResults:
    """It holds only what may yet be raised, since a state can live for as long as its process."""

    def __init__(self, link: ClientSession) -> None:
        self.raised: set[int] = set()
        """The causes of the failures that the program has been shown."""
        self._link = link
        self._unread: dict[int, set[PendingResult]] = {}
        """By state."""

    def add(self, reply: PendingResult) -> None:
        self._unread.setdefault(reply.state, set()).add(reply)
        if reply.shape is None:  # Otherwise its type may still refuse it.
            reply.future.add_done_callback(lambda future: None if future.exception() else self.strike(reply))

    def strike(self, reply: PendingResult) -> None:
        self._unread.get(reply.state, set()).discard(reply)

    def strike_state(self, state: int) -> None:
        self._unread.pop(state, None)

    def outstanding(self) -> list[Future[Any]]:
        return [reply.future for reply in self._in_order()]

    def raise_unread(self) -> None:
        """Wait for what is still running, and raise the first failure that would otherwise be lost."""
        self._link.note_wait()
        for reply in self._in_order():
            if not (reply.future.exception() and reply.cause in self.raised):
                reply.value()

    def _in_order(self) -> list[PendingResult]:
        return sorted(set[PendingResult]().union(*self._unread.values()), key=attrgetter("id"))
