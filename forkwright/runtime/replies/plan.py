"""The state machine of a reply: which stages it may have, and in what order.

[<think> reasoning </think> [newline]] (answer | [free text] block ([newline] block)* [newline] end)

A block is one tool call, or one list of calls, with the markers around it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from forkwright.grammar import Grammar
from forkwright.grammar.constraint import TokenConstraint
from forkwright.runtime.replies.markers import ReplyMarkers
from forkwright.runtime.replies.stages import FreeText, OneToken, ReasoningStage


class ReplyPart(Enum):
    REASONING_OPENING = auto()
    REASONING = auto()
    NEWLINE = auto()
    CALL_OPENING = auto()
    CALLS = auto()
    CALL_CLOSING = auto()
    ANSWER = auto()
    END = auto()


OpenStages = dict[ReplyPart, TokenConstraint]
"""The stages that the next token may belong to, each with its constraint."""


@dataclass(frozen=True, kw_only=True)
class ReplyPlan:
    markers: ReplyMarkers
    starts_in_reasoning: bool
    reasoning_tokens: int
    """The token budget for reasoning; zero disables it."""
    has_tools: bool
    calls: Grammar | None
    """The grammar of one block, if any tool may be called."""
    most_blocks: int
    may_answer: bool
    answer: Grammar | None
    close_within: int | None

    def first(self) -> OpenStages:
        if self.starts_in_reasoning:
            return self._reasoning()
        stages = self._content(0)
        if self.reasoning_tokens:
            stages[ReplyPart.REASONING_OPENING] = self._one_of(self.markers.reasoning_tags[:1])
        return stages

    def after(self, done: Sequence[ReplyPart], tokens: int, was_free: bool) -> OpenStages:
        """The stages that may follow the `done` ones, which took `tokens` tokens. Empty if the reply is over.

        `was_free` says that the last stage was free text, which finishes only when a tool call starts.
        """
        blocks = done.count(ReplyPart.CALLS)
        match done[-1]:
            case ReplyPart.REASONING_OPENING:
                return self._reasoning()
            case ReplyPart.REASONING | ReplyPart.NEWLINE if not blocks and done.count(ReplyPart.NEWLINE) < 2:
                return self._content(tokens) | {ReplyPart.NEWLINE: self._one_of(self.markers.line_breaks)}
            case ReplyPart.NEWLINE:
                return self._block() | self._end() if blocks else self._content(tokens)
            case ReplyPart.ANSWER if was_free:
                return self._block()
            case ReplyPart.CALL_OPENING if self.calls:
                return {ReplyPart.CALLS: self.calls.guide()}
            case ReplyPart.CALLS if self.markers.call_closing is not None:
                return {ReplyPart.CALL_CLOSING: self._one_of([self.markers.call_closing])}
            case ReplyPart.CALLS | ReplyPart.CALL_CLOSING if blocks < self.most_blocks:
                return (
                    self._block() | self._end() | {ReplyPart.NEWLINE: self._one_of(self.markers.line_breaks)}
                )
        return {}

    def _content(self, tokens: int) -> OpenStages:
        """The stages that may start the main content: an answer or tool calls."""
        if not self.may_answer:
            return self._block()
        if self.answer:
            room = None if self.close_within is None else self.close_within - tokens
            return {ReplyPart.ANSWER: self.answer.guide(None, room), **self._block()}
        stages: OpenStages = {
            ReplyPart.ANSWER: FreeText(self.markers, self.has_tools, may_call=bool(self.calls))
        }
        # A call that opens with its own token is recognized at once, with no rollback of free text.
        return stages if self.markers.call_opening is None else stages | self._block()

    def _block(self) -> OpenStages:
        if not self.calls:
            return {}
        if self.markers.call_opening is None:
            return {ReplyPart.CALLS: self.calls.guide()}
        return {ReplyPart.CALL_OPENING: self._one_of([self.markers.call_opening])}

    def _reasoning(self) -> OpenStages:
        return {ReplyPart.REASONING: ReasoningStage(self.markers, self.reasoning_tokens)}

    def _end(self) -> OpenStages:
        return {ReplyPart.END: self._one_of(self.markers.vocabulary.end_tokens)}

    def _one_of(self, tokens: Sequence[int]) -> TokenConstraint:
        return OneToken(tokens, self.markers.vocabulary)
