"""One line of a program's fork tree, as the client keeps track of it."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any

from forkwright.programs.session.client_session import ClientSession, PendingResult
from forkwright.programs.session.unread import UnreadResults
from forkwright.protocol import operations as ops
from forkwright.protocol.errors import CancelledError, Error, InputError


class BranchHandle:
    """Mirrors one engine state. Several `State`s, a program's and its sub-programs', may write to it."""

    def __init__(
        self, link: ClientSession, parent: "BranchHandle | None" = None, path: tuple[int, ...] = ()
    ) -> None:
        self.link = link
        self.number: int = next(link.numbers) if parent else 0
        self.path = path
        self.ledger: UnreadResults = parent.ledger if parent else UnreadResults(link)
        self.is_closed = False
        self.in_own_turn = False
        """Whether a `with` block or a role holds a turn open. An inherited turn gives way to the next."""
        self._offers: list[Future[Any]] = []
        self._children: set[BranchHandle] = set()
        """Those that are open."""
        self._siblings: set[BranchHandle] = parent._children if parent else set()
        self._places = count()
        self._is_detour = False

    def send(self, operation: ops.Operation) -> None:
        self._check_open()
        self.link.send(operation)

    def ask(self, request: ops.Request, reply: PendingResult) -> PendingResult:
        self._check_open()
        return self.link.ask(request, reply)

    def new_reply(self, name: str | None = None, **fields: Any) -> PendingResult:
        return PendingResult(next(self.link.numbers), self.number, name, self.path, **fields)

    @contextmanager
    def turn(self, role: ops.Role) -> Iterator[None]:
        if self.in_own_turn:
            raise InputError(f"A {role} turn cannot begin inside another turn")
        self.send(ops.BeginTurn(self.number, role))
        self.in_own_turn = True
        try:
            yield
        finally:
            self.in_own_turn = False
            self.link.send(ops.EndTurn(self.number))

    @contextmanager
    def reading(self, reply: PendingResult) -> Iterator[None]:
        """Once the program has been shown a failure, it is the program's to handle, and the line goes on."""
        if not reply.future.done():
            self.link.note_wait()
        try:
            yield
        except Error:
            if reply.cause is not None:
                self.ledger.raised.add(reply.cause)
                self.link.send(ops.Resume(self.number, reply.cause))
            raise
        finally:
            self.ledger.strike(reply)

    def fork(self, width: int) -> list["BranchHandle"]:
        return self._branch_out([(*self.path, next(self._places)) for _ in range(width)])

    def adopt(self, other: "BranchHandle") -> None:
        offer = other.new_reply()
        other.ask(ops.Offer(other.number, offer.id), offer)
        other._offers = [future for future in (*other._offers, offer.future) if not future.done()]
        self.send(ops.Adopt(self.number, offer.id))

    def detour(self) -> tuple["BranchHandle", Callable[[], None]]:
        """A branch that this line waits for, and the function that has it go on from there."""
        (branch,) = self._branch_out([self.path])  # It takes no place among the branches that users see.
        branch._is_detour = True
        offer = branch.new_reply()
        self.send(ops.Adopt(self.number, offer.id))

        def hand_back() -> None:
            branch._offers.append(self.link.ask(ops.Offer(branch.number, offer.id), offer).future)
            branch.close()

        return branch, hand_back

    def close(self) -> None:
        """Prune this line and all that was forked from it, once whoever adopted from them is served."""
        lines = [self]
        for line in lines:
            lines += [child for child in list(line._children) if not child._is_detour]
            line.is_closed = True
            line._siblings.discard(line)
            self.ledger.strike_state(line.number)
        self._close_after([offer for line in lines for offer in line._offers], lines)

    def _branch_out(self, paths: list[tuple[int, ...]]) -> list["BranchHandle"]:
        lines = [BranchHandle(self.link, self, path) for path in paths]
        self.send(ops.Fork(self.number, tuple(line.number for line in lines)))
        self._children.update(lines)
        return lines

    def _close_after(self, offers: list[Future[Any]], lines: list["BranchHandle"]) -> None:
        if waiting := [offer for offer in offers if not offer.done()]:
            waiting[0].add_done_callback(lambda _: self._close_after(waiting, lines))
            return
        for line in lines:
            self.link.send(ops.Close(line.number))
            # A detour is part of its line's own work, which an adopter was waiting for until now.
            for detour in list(line._children):
                detour.close()

    def _check_open(self) -> None:
        if self.is_closed:
            raise CancelledError("The branch was closed")


async def settled(future: Future[Any]) -> None:
    """Wait without blocking the loop. A failure is left for the plain twin to raise."""
    with suppress(Exception):
        await asyncio.wrap_future(future)
