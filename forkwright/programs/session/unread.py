"""Tracks the results that a program has not read, so that their failures are still raised."""

from concurrent.futures import Future
from operator import attrgetter
from typing import Any

from forkwright.programs.session.client_session import ClientSession, PendingResult


class UnreadResults:
    """The unread results that may still fail. Others are dropped, since a session can be long-lived."""

    def __init__(self, session: ClientSession) -> None:
        self.raised: set[int] = set()
        """The causes of the failures that were already raised to the program."""
        self._session = session
        self._by_state: dict[int, set[PendingResult]] = {}
        """By state."""

    def add(self, pending: PendingResult) -> None:
        self._by_state.setdefault(pending.state, set()).add(pending)
        if pending.value_type is None:  # A typed value can still fail validation when it is parsed.
            pending.future.add_done_callback(
                lambda future: None if future.exception() else self.discard(pending)
            )

    def discard(self, pending: PendingResult) -> None:
        self._by_state.get(pending.state, set()).discard(pending)

    def discard_state(self, state: int) -> None:
        self._by_state.pop(state, None)

    def outstanding(self) -> list[Future[Any]]:
        return [pending.future for pending in self._in_order()]

    def raise_unread(self) -> None:
        """Wait for the unread results, and raise the first failure that has not been raised yet."""
        self._session.check_process()
        self._session.notify_blocking()
        for pending in self._in_order():
            if not (pending.future.exception() and pending.cause in self.raised):
                pending.value()

    def _in_order(self) -> list[PendingResult]:
        return sorted(set[PendingResult]().union(*self._by_state.values()), key=attrgetter("id"))
