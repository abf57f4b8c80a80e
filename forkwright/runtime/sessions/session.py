"""One program on the engine's side: it deals operations out to branches, and releases them all at the end."""

import asyncio
import secrets

from forkwright.protocol import operations as ops
from forkwright.protocol.backend import Listener
from forkwright.protocol.errors import CancelledError, Error, Failure, InputError
from forkwright.protocol.events import Ended
from forkwright.radix import Namespace
from forkwright.runtime.context import EngineContext
from forkwright.runtime.sessions.branch import NO_REQUEST, Branch, Fault, QueuedOperation, Snapshot
from forkwright.runtime.sessions.requests import SessionContext

_CLOSED = Fault(Failure.of(CancelledError("The branch was closed")), NO_REQUEST)


class Session:
    def __init__(self, context: EngineContext, options: ops.SessionOptions, listener: Listener) -> None:
        adapter = context.adapters.find(options.adapter)
        private = None if context.options.prefix_cache else id(self)
        namespace = Namespace(adapter.digest, options.cache_salt, private)
        seed = secrets.randbits(64) if options.defaults.seed is None else options.defaults.seed
        self._shared = SessionContext(context, options, namespace, adapter.number, seed, listener)
        self._branches = {0: Branch(self._shared, ())}
        self._offers: dict[int, asyncio.Future[Snapshot]] = {}
        self._stopping: set[asyncio.Task[None]] = set()

    def perform(self, operation: ops.Operation) -> None:
        """Raises only if the session as a whole has gone wrong."""
        branch = self._branches.get(operation.state)
        step = QueuedOperation(operation, self._handover(operation))
        if branch is None:
            step.refuse(self._shared, _CLOSED)
        elif isinstance(operation, ops.Close):
            self._close(operation.state)
        else:
            branch.enqueue(step)
            if isinstance(operation, ops.Fork):
                self._fork(branch, operation, step)

    async def end(self, error: Error | None = None) -> None:
        listener, self._shared.listener = self._shared.listener, lambda event: None
        for state in list(self._branches):
            self._close(state)
        if self._stopping:
            await asyncio.wait(self._stopping)
        if self._shared.namespace.session:
            self._shared.context.engine.scheduler.cache.forget(self._shared.namespace)
        listener(Ended(self._shared.usage, Failure.of(error) if error else None))

    def _fork(self, parent: Branch, fork: ops.Fork, step: QueuedOperation) -> None:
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
            self._branches[state].enqueue(QueuedOperation(ops.Adopt(state, NO_REQUEST), step.handover))

    def _handover(self, operation: ops.Operation) -> asyncio.Future[Snapshot] | None:
        if isinstance(operation, ops.Fork):
            return asyncio.Future()
        if not isinstance(operation, ops.Offer | ops.Adopt):
            return None
        # Whichever of the pair comes first leaves the future here for the other.
        number = operation.id if isinstance(operation, ops.Offer) else operation.offer
        return self._offers.pop(number, None) or self._offers.setdefault(number, asyncio.Future())

    def _close(self, state: int) -> None:
        branch = self._branches.pop(state)
        branch.close(_CLOSED)
        if branch.task and not branch.task.done():
            self._stopping.add(branch.task)
            branch.task.add_done_callback(self._stopping.discard)
