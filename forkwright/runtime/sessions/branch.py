"""One state of a program on the engine's side: a transcript, and a task that works through its operations."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

from forkwright.protocol import operations as ops
from forkwright.protocol.errors import Error, Failure
from forkwright.protocol.events import Details, Done, Failed, Outcome
from forkwright.protocol.transcript import Text, Tokens, Transcript
from forkwright.runtime.engine.wakeups import Completion
from forkwright.runtime.sessions.checkpoints import ForkPoint
from forkwright.runtime.sessions.context import SessionContext
from forkwright.runtime.sessions.requests import RequestRunner
from forkwright.runtime.sessions.saving import check_token_ids
from forkwright.runtime.text.arguments import check_size

logger = logging.getLogger("forkwright")

A = TypeVar("A")
T = TypeVar("T")

NO_REQUEST = -1
"""The `cause` of a failure in an operation that has no request id."""


class Fault(NamedTuple):
    """A failure that makes a branch refuse its later requests, and the id of the request that failed."""

    failure: Failure
    cause: int


class Snapshot(NamedTuple):
    """The state that a fork or an adoption copies. KV pages are found again through the radix tree."""

    transcript: Transcript
    fault: Fault | None
    fork_points: tuple[ForkPoint, ...] = ()


class QueuedOperation(NamedTuple):
    operation: ops.Operation
    handover: Completion[Snapshot] | None = None
    """Set by a `Fork` or an `Offer`, and awaited by an `Adopt`."""

    def hand_over(self, snapshot: Snapshot) -> None:
        if self.handover and not isinstance(self.operation, ops.Adopt):
            self.handover.set(snapshot)

    def refuse(self, session: SessionContext, fault: Fault) -> None:
        self.hand_over(Snapshot(Transcript(), fault))
        if isinstance(self.operation, ops.Request):
            session.listener(Failed(self.operation.id, *fault))


class Branch:
    def __init__(self, session: SessionContext, path: tuple[int, ...]) -> None:
        self._session = session
        self._preparer = session.preparer
        self._runnable = session.engine.runnable
        self._requests = RequestRunner(session, path)
        self._transcript = Transcript()
        self._fault: Fault | None = None
        self._queue: deque[QueuedOperation] = deque()
        self._forks = 0
        self._is_closed = False
        self.task: asyncio.Task[None] | None = None

    def new_branch(self) -> "Branch":
        """Children are numbered across all of this state's forks, so each has its own random stream."""
        self._forks += 1
        return Branch(self._session, (*self._requests.path, self._forks - 1))

    def enqueue(self, queued: QueuedOperation) -> None:
        self._queue.append(queued)
        if len(self._queue) == 1:
            self.task = asyncio.create_task(self._run_queue())
            self._runnable.add(self.task)

    def close(self, fault: Fault) -> None:
        self._is_closed = True
        if self.task:
            self.task.cancel()
            self._runnable.add(self.task)
        self._requests.release()
        while self._queue:
            self._queue.popleft().refuse(self._session, fault)

    async def _run_queue(self) -> None:
        self._runnable.remove_current()
        while self._queue:
            queued = self._queue[0]
            try:
                await self._perform(queued)
            except BaseException as error:
                if self._is_closed:  # The task is cancelled, and its operations have been refused.
                    raise
                if not isinstance(error, Error):
                    logger.exception("An operation failed inside the engine")
                self._fail(queued, error)
            self._queue.popleft()

    def _fail(self, queued: QueuedOperation, error: BaseException) -> None:
        cause = queued.operation.id if isinstance(queued.operation, ops.Request) else NO_REQUEST
        self._fault = self._fault or Fault(Failure.of(error), cause)
        queued.refuse(self._session, self._fault)

    async def _perform(self, queued: QueuedOperation) -> None:
        if isinstance(queued.operation, ops.Fork):
            self._requests.note_fork(self._transcript)
        queued.hand_over(Snapshot(self._transcript, self._fault, self._requests.fork_points))
        match queued.operation:
            case ops.Adopt() if queued.handover:
                await self._adopt(queued.handover)
            case ops.Resume(cause=cause) if self._fault and self._fault.cause == cause:
                self._fault = None
            case ops.Restore() as operation:
                restored = await self._off_thread(self._session.saver.restore, operation)
                self._transcript = self._within_limit(restored)
            case operation if not isinstance(operation, ops.Request):
                self._transcript = self._within_limit(self._apply_edit(operation))
            case request if self._fault:
                if self._fault.cause == NO_REQUEST:  # `Resume` names a fault by a request id, so give it one.
                    self._fault = self._fault._replace(cause=request.id)
                queued.refuse(self._session, self._fault)
            case request:
                outcome = await self._run_request(request)
                self._session.listener(Done(request.id, outcome, self._requests.tracer.writing_seconds))

    async def _adopt(self, handover: Completion[Snapshot]) -> None:
        snapshot = await handover.wait()
        self._fault = self._fault or snapshot.fault
        if snapshot.transcript.turns or not snapshot.fault:
            self._transcript, self._requests.fork_points = snapshot.transcript, snapshot.fork_points

    async def _run_request(self, request: ops.Request) -> Outcome:
        match request:
            case ops.Generate() | ops.Select():
                return await self._call_model(request)
            case ops.Embed():
                return await self._off_thread(self._session.embedder.embed, request)
            case ops.Describe():
                return await self._requests.describe(request, self._transcript)
            case ops.Save():
                return await self._off_thread(self._session.saver.save, self._transcript)
            case ops.Check():
                return await self._off_thread(self._preparer.check, request)
        return None

    async def _off_thread(self, function: Callable[[A], T], argument: A) -> T:
        return await self._session.workers.start(partial(function, argument)).result()

    async def _call_model(self, request: ops.Generate | ops.Select) -> Details:
        # A model call straight after a user, system or tool turn opens an assistant turn.
        before = self._transcript.begin("assistant") if self._transcript.awaits_reply else self._transcript
        if isinstance(request, ops.Generate) and request.reply and not request.continues:
            before = before.for_reply(request.reply)
        if self._preparer.must_close_reasoning(request, before):
            close = partial(self._preparer.close_reasoning, before)
            before = await self._session.workers.start(close, self._preparer.is_quick(before)).result()
        if isinstance(request, ops.Select):
            details, self._transcript = await self._requests.select(request, before)
        else:
            details, self._transcript = await self._requests.generate(request, before)
        return details

    def _apply_edit(self, operation: ops.Operation) -> Transcript:
        transcript = self._transcript
        match operation:
            case ops.Append(text=text, raw=raw):
                return transcript.append(Text(text, raw))
            case ops.AppendImage(image=image):
                return transcript.append(image)
            case ops.AddMessage():
                return transcript.add(operation.turn())
            case ops.DeclareTools(tools=tools):
                return transcript.declare(tools)
            case ops.ConfigureTemplate(arguments=arguments):
                check_size(arguments)
                return transcript.configure(arguments, operation.enable_thinking, operation.reasoning_effort)
            case ops.AppendTokens(token_ids=ids):
                return transcript.append(self._given_tokens(ids))
            case ops.BeginTurn(role=role):
                return transcript.begin(role)
            case ops.EndTurn():
                return transcript.end()
        return transcript

    def _within_limit(self, transcript: Transcript) -> Transcript:
        if transcript.characters > self._preparer.limit.characters:
            raise self._preparer.limit.error(f"it has {transcript.characters} characters")
        return transcript

    def _given_tokens(self, ids: tuple[int, ...]) -> Tokens:
        vocabulary, limit = self._preparer.vocabulary, self._preparer.limit
        if len(ids) > limit.tokens:
            raise limit.error(f"it has {len(ids)} tokens")
        check_token_ids(ids, vocabulary)
        return Tokens(vocabulary.join(ids).decode(errors="replace"), ids)
