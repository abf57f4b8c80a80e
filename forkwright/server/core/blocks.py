"""A reply as consecutive blocks of reasoning, text and tool calls, which Responses and Messages both use."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import pydantic_core

from forkwright.protocol.events import Delta, Details, Done
from forkwright.protocol.tools import CallDelta
from forkwright.server.core.session import AsyncSession
from forkwright.server.wire import Json

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    index: int
    kind: Kind
    call: CallDelta | None = None
    """A call's first delta, for its id and its name."""
    pieces: list[str] = field(default_factory=list)
    is_cut: bool = False
    """Whether the token limit ended it."""

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.pieces)


class BlockEvent(NamedTuple):
    """Each block starts, grows and ends before the next starts."""

    step: Literal["start", "grow", "end"]
    block: Block
    piece: str = ""
    delta: Delta | None = None
    """The source of a piece of text, for its log-probabilities."""


class ReplyBlocks:
    """Reads the output of a session's one open `Generate`, whether or not that is streamed."""

    details: Details
    """Set once `events` has ended."""

    def __init__(self, session: AsyncSession) -> None:
        self.blocks: list[Block] = []
        self._session = session
        self._blank = ""
        """White space that would start a block. Around calls it is only the format's, and is dropped."""

    async def events(self) -> AsyncGenerator[BlockEvent, None]:
        is_streamed = False
        while not isinstance(progress := await self._session.next(), Done):
            if isinstance(progress, Delta):
                is_streamed = True
                for event in self._add(progress):
                    yield event
                await asyncio.sleep(0)  # Reading a backlog would give other requests no turn.
        assert isinstance(progress.outcome, Details)
        self.details = details = progress.outcome
        for event in (*(() if is_streamed else self._add(_as_delta(details))), *self._finish()):
            yield event

    def _add(self, delta: Delta) -> Iterator[BlockEvent]:
        if delta.reasoning:
            yield from self._grow("reasoning", delta.reasoning)
        if delta.text.strip() or (delta.text and self._is_open("text")):
            text, self._blank = self._blank + delta.text, ""
            yield from self._grow("text", text, delta=delta)
        else:
            self._blank += delta.text
        for call in delta.tool_calls:
            yield from self._grow("call", call.arguments, call)

    def _finish(self) -> Iterator[BlockEvent]:
        is_cut = self.details.finish_reason == "length"
        has_answer = any(block.kind != "reasoning" for block in self.blocks)
        if not (has_answer or (is_cut and self.blocks)):  # Clients expect one, even if it is empty.
            yield from self._grow("text", self._blank)
        self.blocks[-1].is_cut = is_cut
        yield BlockEvent("end", self.blocks[-1])

    def _is_open(self, kind: Kind, call: CallDelta | None = None) -> bool:
        last = self.blocks[-1] if self.blocks else None
        return last is not None and (last.kind, last.call and last.call.index) == (kind, call and call.index)

    def _grow(
        self, kind: Kind, piece: str, call: CallDelta | None = None, delta: Delta | None = None
    ) -> Iterator[BlockEvent]:
        if not self._is_open(kind, call):
            if self.blocks:
                yield BlockEvent("end", self.blocks[-1])
            self.blocks.append(Block(len(self.blocks), kind, call))
            yield BlockEvent("start", self.blocks[-1])
        if piece:
            self.blocks[-1].pieces.append(piece)
            yield BlockEvent("grow", self.blocks[-1], piece, delta)


def partial_arguments(text: str) -> Json:
    """A call's arguments, as far as they have been written."""
    try:
        arguments = pydantic_core.from_json(text, allow_partial="trailing-strings")
    except ValueError:
        return {}
    return arguments if isinstance(arguments, dict) else {}


def _as_delta(details: Details) -> Delta:
    calls = [CallDelta(at, call.id, call.name, call.arguments) for at, call in enumerate(details.tool_calls)]
    scores = details.token_ids, details.logprobs, details.top_logprobs
    return Delta(0, details.text, *scores, details.reasoning, calls)
