"""One line of a program's fork tree, as the client keeps track of it."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any

from forkwright.programs.link import Link, Reply
from forkwright.protocol import operations as ops
from forkwright.protocol.errors import CancelledError, Error, InputError


class Ledger:
    """The values that nobody has read yet, so that no failure goes unnoticed."""

    def __init__(self) -> None:
        self.unread: dict[Reply, Line] = {}
        self.raised: set[int] = set()
        """The causes of the failures that the program has been shown."""

    def outstanding(self) -> list[Future[Any]]:
        return [reply.future for reply, line in list(self.unread.items()) if not line.is_closed]

    def raise_unread(self) -> None:
        """Wait for what is still running, and raise the first failure that would otherwise be lost."""
        for reply, line in list(self.unread.items()):
            line.link.note_wait()
            if not line.is_closed and not (reply.future.exception() and reply.cause in self.raised):
                reply.value()


class Line:
    """Mirrors one engine state. Several `State`s, a program's and its sub-programs', may write to it."""

    def __init__(self, link: Link, parent: "Line | None" = None) -> None:
        self.link = link
        self.number: int = next(link.numbers) if parent else 0
        self.path: tuple[int, ...] = (*parent.path, len(parent.children)) if parent else ()
        self.ledger: Ledger = parent.ledger if parent else Ledger()
        self.children: list[Line] = []
        self.is_closed = False
        self.in_own_turn = False
        """Whether a `with` block or a role holds a turn open. An inherited turn gives way to the next."""
        self._offers: list[Future[Any]] = []
        self._is_detour = False

    def send(self, operation: ops.Operation) -> None:
        self._check_open()
        self.link.send(operation)

    def ask(self, request: ops.Request, reply: Reply) -> Reply:
        self._check_open()
        return self.link.ask(request, reply)

    def new_reply(self, name: str | None = None, **fields: Any) -> Reply:
        return Reply(next(self.link.numbers), name, self.path, **fields)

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
    def reading(self, reply: Reply) -> Iterator[None]:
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
            self.ledger.unread.pop(reply, None)

    def fork(self, count: int) -> list["Line"]:
        first = len(self.children)
        for _ in range(count):
            self.children.append(Line(self.link, self))
        self.send(ops.Fork(self.number, tuple(line.number for line in self.children[first:])))
        return self.children[first:]

    def adopt(self, other: "Line") -> None:
        offer = other.new_reply()
        other.ask(ops.Offer(other.number, offer.id), offer)
        other._offers.append(offer.future)
        self.send(ops.Adopt(self.number, offer.id))

    def detour(self) -> tuple["Line", Callable[[], None]]:
        """A branch that this line waits for, and the function that has it go on from there."""
        (branch,) = self.fork(1)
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
            lines += [child for child in line.children if not (child.is_closed or child._is_detour)]
            line.is_closed = True
        self._close_after([offer for line in lines for offer in line._offers], lines)

    def _close_after(self, offers: list[Future[Any]], lines: list["Line"]) -> None:
        if waiting := [offer for offer in offers if not offer.done()]:
            waiting[0].add_done_callback(lambda _: self._close_after(waiting, lines))
            return
        for line in lines:
            self.link.send(ops.Close(line.number))
            # A detour is part of its line's own work, which an adopter was waiting for until now.
            for detour in [child for child in line.children if not child.is_closed]:
                detour.close()

    def _check_open(self) -> None:
        if self.is_closed:
            raise CancelledError("The branch was closed")


async def settled(future: Future[Any]) -> None:
    """Wait without blocking the loop. A failure is left for the plain twin to raise."""
    with suppress(Exception):
        await asyncio.wrap_future(future)
