"""The client's handle on one branch of a program's fork tree."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from itertools import count
from typing import Any

from forkwright.programs.session.client_session import ClientSession, PendingResult
from forkwright.programs.session.unread import UnreadResults
from forkwright.protocol import operations as ops
from forkwright.protocol.errors import CancelledError, Error, InputError
from forkwright.protocol.transcript import Role


class BranchHandle:
    """Sends operations to one engine state. A program's `State` shares it with those of its sub-programs."""

    def __init__(
        self, session: ClientSession, parent: "BranchHandle | None" = None, path: tuple[int, ...] = ()
    ) -> None:
        self.session = session
        self.number: int = next(session.numbers) if parent else 0
        self.path = path
        self.unread: UnreadResults = parent.unread if parent else UnreadResults(session)
        self.is_closed = False
        self.in_own_turn = False
        """Whether this branch has opened a turn. One inherited from a fork does not count."""
        self._offers: list[Future[Any]] = []
        self._children: set[BranchHandle] = set()
        """The open branches that were forked from this one."""
        self._siblings: set[BranchHandle] = parent._children if parent else set()
        self._fork_indices = count()
        self._is_hidden = False

    def send(self, operation: ops.Operation) -> None:
        self._check_open()
        self.session.send(operation)

    def submit(self, request: ops.Request, pending: PendingResult) -> PendingResult:
        self._check_open()
        return self.session.submit(request, pending)

    def new_result(self, name: str | None = None, **fields: Any) -> PendingResult:
        return PendingResult(next(self.session.numbers), self.number, name, self.path, **fields)

    @contextmanager
    def turn(self, role: Role) -> Iterator[None]:
        if self.in_own_turn:
            raise InputError(f"A {role} turn cannot begin inside another turn")
        self.send(ops.BeginTurn(self.number, role))
        self.in_own_turn = True
        try:
            yield
        finally:
            self.in_own_turn = False
            self.session.send(ops.EndTurn(self.number))

    @contextmanager
    def reading(self, pending: PendingResult) -> Iterator[None]:
        """Wrap a blocking read of `pending`.

        If the read raises, the failure counts as handled, and the engine is told to resume the branch.
        """
        if not pending.future.done():
            self.session.notify_blocking()
        try:
            yield
        except Error:
            if pending.cause is not None:
                self.unread.raised.add(pending.cause)
                self.session.send(ops.Resume(self.number, pending.cause))
            raise
        finally:
            self.unread.discard(pending)

    def fork(self, width: int) -> list["BranchHandle"]:
        return self._fork_at([(*self.path, next(self._fork_indices)) for _ in range(width)])

    def adopt(self, other: "BranchHandle") -> None:
        offer = other.new_result()
        other.submit(ops.Offer(other.number, offer.id), offer)
        other._offers = [future for future in (*other._offers, offer.future) if not future.done()]
        self.send(ops.Adopt(self.number, offer.id))

    def hidden_branch(self) -> tuple["BranchHandle", Callable[[], None]]:
        """Fork a branch that the program never sees, and return it with a `rejoin` function.

        This branch's later operations wait until `rejoin` is called, and continue from the hidden branch's
        context.
        """
        (branch,) = self._fork_at([self.path])  # It uses no index in the fork paths that users see.
        branch._is_hidden = True
        offer = branch.new_result()
        self.send(ops.Adopt(self.number, offer.id))

        def rejoin() -> None:
            branch._offers.append(self.session.submit(ops.Offer(branch.number, offer.id), offer).future)
            branch.close()

        return branch, rejoin

    def close(self) -> None:
        """Close this branch and its descendants, once any pending adoptions from them have finished."""
        branches = [self]
        for branch in branches:
            branches += [child for child in list(branch._children) if not child._is_hidden]
            branch.is_closed = True
            branch._siblings.discard(branch)
            self.unread.discard_state(branch.number)
        self._close_after([offer for branch in branches for offer in branch._offers], branches)

    def _fork_at(self, paths: list[tuple[int, ...]]) -> list["BranchHandle"]:
        branches = [BranchHandle(self.session, self, path) for path in paths]
        self.send(ops.Fork(self.number, tuple(branch.number for branch in branches)))
        self._children.update(branches)
        return branches

    def _close_after(self, offers: list[Future[Any]], branches: list["BranchHandle"]) -> None:
        if waiting := [offer for offer in offers if not offer.done()]:
            waiting[0].add_done_callback(lambda _: self._close_after(waiting, branches))
            return
        for branch in branches:
            self.session.send(ops.Close(branch.number))
            # Hidden branches close last, because a pending offer may have depended on their work.
            for hidden in list(branch._children):
                hidden.close()

    def _check_open(self) -> None:
        self.session.check_process()
        if self.is_closed:
            raise CancelledError("The branch was closed")
