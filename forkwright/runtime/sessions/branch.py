"""One state of a program on the engine's side: a transcript, and a task that works through its operations."""

import asyncio
import logging
from collections import deque
from typing import NamedTuple

from forkwright.protocol import operations as ops
from forkwright.protocol.errors import Error, Failure, InputError
from forkwright.protocol.events import Context, Details, Done, Failed
from forkwright.runtime.sessions.requests import RequestRunner, SessionContext
from forkwright.runtime.text.transcript import Text, Tokens, Transcript, Turn

logger = logging.getLogger("forkwright")

NO_REQUEST = -1
"""The cause of a failure in an operation that has no number."""


class Fault(NamedTuple):
    failure: Failure
    cause: int


class Snapshot(NamedTuple):
    """What a fork or an adoption hands over. The pages follow by themselves, through the radix tree."""

    transcript: Transcript
    fault: Fault | None


class QueuedOperation(NamedTuple):
    operation: ops.Operation
    handover: "asyncio.Future[Snapshot] | None" = None
    """What a `Fork` or an `Offer` fills, and an `Adopt` waits for."""

    def hand_over(self, snapshot: Snapshot) -> None:
        if self.handover and not isinstance(self.operation, ops.Adopt) and not self.handover.done():
            self.handover.set_result(snapshot)

    def refuse(self, session: SessionContext, fault: Fault) -> None:
        self.hand_over(Snapshot(Transcript(), fault))
        if isinstance(self.operation, ops.Request):
            session.listener(Failed(self.operation.id, *fault))


class Branch:
    def __init__(self, session: SessionContext, path: tuple[int, ...]) -> None:
        self._session = session
        self._requests = RequestRunner(session, path)
        self._transcript = Transcript()
        self._fault: Fault | None = None
        self._steps: deque[QueuedOperation] = deque()
        self._forks = 0
        self.task: asyncio.Task[None] | None = None

    def new_branch(self) -> "Branch":
        """Numbered across all of this state's forks, so that no two branches draw the same numbers."""
        self._forks += 1
        return Branch(self._session, (*self._requests.path, self._forks - 1))

    def enqueue(self, step: QueuedOperation) -> None:
        self._steps.append(step)
        if len(self._steps) == 1:
            self.task = asyncio.create_task(self._work())

    def close(self, fault: Fault) -> None:
        if self.task:
            self.task.cancel()
        self._requests.release()
        while self._steps:
            self._steps.popleft().refuse(self._session, fault)

    async def _work(self) -> None:
        while self._steps:
            step = self._steps[0]
            try:
                await self._perform(step)
            except Exception as error:
                if not isinstance(error, Error):
                    logger.exception("An operation failed inside the engine")
                self._fail(step, error)
            self._steps.popleft()

    def _fail(self, step: QueuedOperation, error: Exception) -> None:
        cause = step.operation.id if isinstance(step.operation, ops.Request) else NO_REQUEST
        self._fault = self._fault or Fault(Failure.of(error), cause)
        step.refuse(self._session, self._fault)

    async def _perform(self, step: QueuedOperation) -> None:
        step.hand_over(Snapshot(self._transcript, self._fault))
        match step.operation:
            case ops.Adopt() if step.handover:
                await self._adopt(step.handover)
            case ops.Resume(cause=cause) if self._fault and self._fault.cause == cause:
                self._fault = None
            case operation if not isinstance(operation, ops.Request):
                self._transcript = self._bounded(self._edited(operation))
            case request if self._fault:
                if self._fault.cause == NO_REQUEST:  # Told apart from others by the first that it stops.
                    self._fault = self._fault._replace(cause=request.id)
                step.refuse(self._session, self._fault)
            case request:
                outcome = await self._answer(request)
                self._session.listener(Done(request.id, outcome, self._requests.tracer.writing_seconds))

    async def _adopt(self, handover: asyncio.Future[Snapshot]) -> None:
        # Shielded, since every branch of a fork waits for the same future.
        snapshot = handover.result() if handover.done() else await asyncio.shield(handover)
        self._fault = self._fault or snapshot.fault
        if snapshot.transcript.turns or not snapshot.fault:
            self._transcript = snapshot.transcript

    async def _answer(self, request: ops.Request) -> Details | Context | None:
        if isinstance(request, ops.Describe):
            return await self._requests.describe(request, self._transcript)
        if not isinstance(request, ops.Generate | ops.Select):
            return None
        # Straight after somebody else's turn, the only sensible thing to write is the assistant's.
        before = self._transcript.begin("assistant") if self._transcript.awaits_reply else self._transcript
        if isinstance(request, ops.Select):
            details, self._transcript = await self._requests.select(request, before)
        else:
            before = before.for_reply(request.reply) if request.reply else before
            details, self._transcript = await self._requests.generate(request, before)
        return details

    def _edited(self, operation: ops.Operation) -> Transcript:
        transcript = self._transcript
        match operation:
            case ops.Append(text=text, raw=raw):
                return transcript.append(Text(text, raw))
            case ops.AddMessage(role=role, content=content, tool_calls=calls):
                return transcript.add(
                    Turn(role, (Text(content),), calls, operation.tool_call_id, operation.reasoning)
                )
            case ops.DeclareTools(tools=tools):
                return transcript.declare(tools)
            case ops.AppendTokens(token_ids=ids):
                return transcript.append(self._given_tokens(ids))
            case ops.BeginTurn(role=role):
                return transcript.begin(role)
            case ops.EndTurn():
                return transcript.end()
        return transcript

    def _bounded(self, transcript: Transcript) -> Transcript:
        if transcript.characters > self._session.context.max_characters:
            raise self._session.context.too_long(f"it has {transcript.characters} characters")
        return transcript

    def _given_tokens(self, ids: tuple[int, ...]) -> Tokens:
        context = self._session.context
        vocabulary = context.text_processor.vocabulary
        if len(ids) > context.max_context:
            raise context.too_long(f"it has {len(ids)} tokens")
        if strangers := [token for token in ids if not 0 <= token < vocabulary.size]:
            raise InputError(
                f"The prompt has token {strangers[0]}, but the vocabulary ends at {vocabulary.size - 1}"
            )
        return Tokens(vocabulary.join(ids).decode(errors="replace"), ids)
