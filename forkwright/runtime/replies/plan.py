"""What a reply may hold, and in what order.

[<think> thought </think> [gap]] (answer | [free text] block ([gap] block)* [gap] end)
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from forkwright.grammar import Grammar
from forkwright.runtime.replies.markers import Markers
from forkwright.runtime.replies.stages import FreeText, OneToken, Stage, Thought


class Part(Enum):
    THOUGHT_OPENING = auto()
    THOUGHT = auto()
    GAP = auto()
    CALL_OPENING = auto()
    CALLS = auto()
    CALL_CLOSING = auto()
    ANSWER = auto()
    END = auto()


Ways = dict[Part, Stage]


@dataclass(frozen=True, kw_only=True)
class Plan:
    markers: Markers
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

    def first(self) -> Ways:
        if self.starts_in_thought:
            return self._thought()
        ways = self._substance(0)
        if self.thought_tokens:
            ways[Part.THOUGHT_OPENING] = self._one_of(self.markers.thought[:1])
        return ways

    def after(self, done: Sequence[Part], tokens: int, was_free: bool) -> Ways:
        """The ways on from these finished stages. Free text finishes only by starting a call."""
        blocks = done.count(Part.CALLS)
        match done[-1]:
            case Part.THOUGHT_OPENING:
                return self._thought()
            case Part.THOUGHT | Part.GAP if not blocks and done.count(Part.GAP) < 2:
                return self._substance(tokens) | {Part.GAP: self._one_of(self.markers.line_breaks)}
            case Part.GAP:
                return self._block() | self._end() if blocks else self._substance(tokens)
            case Part.ANSWER if was_free:
                return self._block()
            case Part.CALL_OPENING if self.calls:
                return {Part.CALLS: self.calls.guide()}
            case Part.CALLS if self.markers.call_closing is not None:
                return {Part.CALL_CLOSING: self._one_of([self.markers.call_closing])}
            case Part.CALLS | Part.CALL_CLOSING if blocks < self.most_blocks:
                return self._block() | self._end() | {Part.GAP: self._one_of(self.markers.line_breaks)}
        return {}

    def _substance(self, tokens: int) -> Ways:
        if not self.may_answer:
            return self._block()
        if self.answer:
            room = None if self.close_within is None else self.close_within - tokens
            return {Part.ANSWER: self.answer.guide(None, room), **self._block()}
        ways: Ways = {Part.ANSWER: FreeText(self.markers, self.has_tools, may_call=bool(self.calls))}
        # An opening token needs no taking back to be known for what it is.
        return ways if self.markers.call_opening is None else ways | self._block()

    def _block(self) -> Ways:
        if not self.calls:
            return {}
        if self.markers.call_opening is None:
            return {Part.CALLS: self.calls.guide()}
        return {Part.CALL_OPENING: self._one_of([self.markers.call_opening])}

    def _thought(self) -> Ways:
        return {Part.THOUGHT: Thought(self.markers, self.thought_tokens)}

    def _end(self) -> Ways:
        return {Part.END: self._one_of(self.markers.vocabulary.end_tokens)}

    def _one_of(self, tokens: Sequence[int]) -> Stage:
        return OneToken(tokens, self.markers.vocabulary)
