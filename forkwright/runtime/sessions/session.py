"""One program on the engine's side: it routes operations to branches, and releases them all at the end."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager

from forkwright.protocol import operations as ops
from forkwright.protocol.errors import CancelledError, Error, Failure, InputError
from forkwright.protocol.events import Ended
from forkwright.runtime.engine.wakeups import Completion
from forkwright.runtime.sessions.branch import NO_REQUEST, Branch, Fault, QueuedOperation, Snapshot
from forkwright.runtime.sessions.context import SessionContext

logger = logging.getLogger("forkwright")

_CLOSED = Fault(Failure.of(CancelledError("The branch was closed")), NO_REQUEST)


class Session:
    def __init__(self, context: SessionContext) -> None:
        self._context = context
        self._branches = {0: Branch(self._context, ())}
        self._offers: dict[int, Completion[Snapshot]] = {}
        self._stopping: set[asyncio.Task[None]] = set()

    def perform(self, operation: ops.Operation) -> None:
        """Queue an operation on its branch. An error raised here must end the whole session."""
        branch = self._branches.get(operation.state)
        queued = QueuedOperation(operation, self._handover(operation))
        if branch is None:
            queued.refuse(self._context, _CLOSED)
        elif isinstance(operation, ops.Close):
            self._close(operation.state)
        else:
            branch.enqueue(queued)
            if isinstance(operation, ops.Fork):
                self._fork(branch, operation, queued)

    async def end(self, error: Error | None = None) -> None:
        listener, self._context.listener = self._context.listener, lambda event: None
        for state in list(self._branches):
            with _logging_failure():
                self._close(state)
        with _logging_failure():
            self._context.workers.close()
        if self._stopping:
            await asyncio.wait(self._stopping)
        if self._context.namespace.session:
            with _logging_failure():
                self._context.engine.evict(self._context.namespace)
        listener(Ended(self._context.usage, Failure.of(error) if error else None))

    def _fork(self, parent: Branch, fork: ops.Fork, queued: QueuedOperation) -> None:
        if len(fork.branches) > ops.MAX_FORK_WIDTH:
            raise InputError(f"A fork may have {ops.MAX_FORK_WIDTH} branches, not {len(fork.branches)}")
        if len(self._branches) + len(fork.branches) > ops.MAX_OPEN_STATES:
            raise InputError(
                f"A program may have {ops.MAX_OPEN_STATES} open branches: close those it is done with"
            )
        for state in fork.branches:
            if state in self._branches:
                raise InputError(f"State {state} exists already")
            self._branches[state] = parent.new_branch()
            self._branches[state].enqueue(QueuedOperation(ops.Adopt(state, NO_REQUEST), queued.handover))

    def _handover(self, operation: ops.Operation) -> Completion[Snapshot] | None:
        if not isinstance(operation, ops.Fork | ops.Offer | ops.Adopt):
            return None
        handover = Completion[Snapshot](self._context.engine.runnable)
        if isinstance(operation, ops.Fork):
            return handover
        # Whichever of the pair comes first leaves its handover here for the other.
        number = operation.id if isinstance(operation, ops.Offer) else operation.offer
        return self._offers.pop(number, None) or self._offers.setdefault(number, handover)

    def _close(self, state: int) -> None:
        branch = self._branches.pop(state)
        branch.close(_CLOSED)
        if branch.task and not branch.task.done():
            self._stopping.add(branch.task)
            branch.task.add_done_callback(self._stopping.discard)


@contextmanager
def _logging_failure() -> Iterator[None]:
    """If a step of a session's end fails, the rest must still run: the program is waiting for `Ended`."""
    try:
        yield
    except BaseException:
        logger.exception("A session failed while it ended")
