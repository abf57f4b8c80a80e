"""What a reply may hold, and in what order.

[<think> thought </think> [gap]] (answer | [free text] block ([gap] block)* [gap] end)
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from forkwright.grammar import Grammar
from forkwright.grammar.constraint import TokenConstraint
from forkwright.runtime.replies.markers import ReplyMarkers
from forkwright.runtime.replies.stages import FreeText, OneToken, Thought


class ReplyPart(Enum):
    THOUGHT_OPENING = auto()
    THOUGHT = auto()
    GAP = auto()
    CALL_OPENING = auto()
    CALLS = auto()
    CALL_CLOSING = auto()
    ANSWER = auto()
    END = auto()


OpenStages = dict[ReplyPart, TokenConstraint]


@dataclass(frozen=True, kw_only=True)
class ReplyPlan:
    markers: ReplyMarkers
    starts_in_thought: bool
    thought_tokens: int
    """The bound on reasoning; zero if there is to be none."""
    has_tools: bool
    calls: Grammar | None
    """Of one block."""
    most_blocks: int
    may_answer: bool
    answer: Grammar | None
    close_within: int | None

    def first(self) -> OpenStages:
        if self.starts_in_thought:
            return self._thought()
        ways = self._substance(0)
        if self.thought_tokens:
            ways[ReplyPart.THOUGHT_OPENING] = self._one_of(self.markers.thought[:1])
        return ways

    def after(self, done: Sequence[ReplyPart], tokens: int, was_free: bool) -> OpenStages:
        """The ways on from these finished stages. Free text finishes only by starting a call."""
        blocks = done.count(ReplyPart.CALLS)
        match done[-1]:
            case ReplyPart.THOUGHT_OPENING:
                return self._thought()
            case ReplyPart.THOUGHT | ReplyPart.GAP if not blocks and done.count(ReplyPart.GAP) < 2:
                return self._substance(tokens) | {ReplyPart.GAP: self._one_of(self.markers.line_breaks)}
            case ReplyPart.GAP:
                return self._block() | self._end() if blocks else self._substance(tokens)
            case ReplyPart.ANSWER if was_free:
                return self._block()
            case ReplyPart.CALL_OPENING if self.calls:
                return {ReplyPart.CALLS: self.calls.guide()}
            case ReplyPart.CALLS if self.markers.call_closing is not None:
                return {ReplyPart.CALL_CLOSING: self._one_of([self.markers.call_closing])}
            case ReplyPart.CALLS | ReplyPart.CALL_CLOSING if blocks < self.most_blocks:
                return self._block() | self._end() | {ReplyPart.GAP: self._one_of(self.markers.line_breaks)}
        return {}

    def _substance(self, tokens: int) -> OpenStages:
        if not self.may_answer:
            return self._block()
        if self.answer:
            room = None if self.close_within is None else self.close_within - tokens
            return {ReplyPart.ANSWER: self.answer.guide(None, room), **self._block()}
        ways: OpenStages = {
            ReplyPart.ANSWER: FreeText(self.markers, self.has_tools, may_call=bool(self.calls))
        }
        # An opening token needs no taking back to be known for what it is.
        return ways if self.markers.call_opening is None else ways | self._block()

    def _block(self) -> OpenStages:
        if not self.calls:
            return {}
        if self.markers.call_opening is None:
            return {ReplyPart.CALLS: self.calls.guide()}
        return {ReplyPart.CALL_OPENING: self._one_of([self.markers.call_opening])}

    def _thought(self) -> OpenStages:
        return {ReplyPart.THOUGHT: Thought(self.markers, self.thought_tokens)}

    def _end(self) -> OpenStages:
        return {ReplyPart.END: self._one_of(self.markers.vocabulary.end_tokens)}

    def _one_of(self, tokens: Sequence[int]) -> TokenConstraint:
        return OneToken(tokens, self.markers.vocabulary)
