"""The state machine of a reply: which stages it may have, and in what order.

[reasoning] (answer | [free text | preamble] block ([newline] block)* [newline] end)

A block is one tool call, or one list of calls. Each part has the markers that the model's format puts around
it, and up to two line breaks may follow the reasoning.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from forkwright.grammar import Grammar
from forkwright.grammar.constraint import TokenConstraint
from forkwright.runtime.replies.markers import ReplyMarkers
from forkwright.runtime.replies.stages import FreeText, Marker, OneToken, ReplyPart, Trigger

OpenStages = dict[ReplyPart, TokenConstraint]
"""The stages that the next token may belong to, each with its constraint."""

_MOST_NEWLINES = 2


@dataclass(frozen=True, kw_only=True)
class ReplyPlan:
    markers: ReplyMarkers
    starts_in_reasoning: bool
    invites_reasoning: bool
    """Whether reasoning may precede a constrained answer or call. Free text may always start with it."""
    reasoning_tokens: int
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
        return self._content([], 0) | (self._newline() if self.markers.format.starts_with_newline else {})

    def after(self, done: Sequence[ReplyPart], tokens: int, triggered: ReplyPart | None) -> OpenStages:
        """The stages that may follow the `done` ones, which took `tokens` tokens. Empty if the reply is over.

        `triggered` is the part whose start ended the last stage, if that was free text.
        """
        if triggered:
            return self._block() if triggered is ReplyPart.CALLS else self._marker(triggered)
        if ReplyPart.CALLS in done:
            return self._after_calls(done)
        match done[-1]:
            case ReplyPart.REASONING_OPENING:
                return self._reasoning(tokens if ReplyPart.REASONING in done else 0)
            case ReplyPart.REASONING_CLOSING | ReplyPart.NEWLINE:
                is_last = all(part is ReplyPart.NEWLINE for part in done[-_MOST_NEWLINES:])
                return self._content(done, tokens) | ({} if is_last else self._newline())
            case ReplyPart.PREAMBLE_OPENING:
                return self._text_until(ReplyPart.PREAMBLE, ReplyPart.PREAMBLE_CLOSING)
            case ReplyPart.PREAMBLE_CLOSING:
                return self._marker(ReplyPart.ANSWER_OPENING) | self._block()
            case ReplyPart.ANSWER_OPENING:
                return self._answer(done, tokens)
            case ReplyPart.CALL_OPENING:
                return self._calls()
        return {}

    def _after_calls(self, done: Sequence[ReplyPart]) -> OpenStages:
        match done[-1]:
            case ReplyPart.NEWLINE:
                return self._block() | self._end()
            case ReplyPart.CALL_OPENING:
                return self._calls()
            case ReplyPart.CALLS if self.markers.call_closing is not None:
                return {ReplyPart.CALL_CLOSING: self._one_of([self.markers.call_closing])}
            case ReplyPart.CALLS | ReplyPart.CALL_CLOSING if done.count(ReplyPart.CALLS) < self.most_blocks:
                return self._block() | self._end() | self._newline()
        return {}

    def _content(self, done: Sequence[ReplyPart], tokens: int) -> OpenStages:
        """The stages that may start the reasoning, if there has been none, an answer or tool calls."""
        reasoning, has_reasoned = self.markers.reasoning, ReplyPart.REASONING_CLOSING in done
        stages: OpenStages = {}
        if reasoning and reasoning.answer_opening and (has_reasoned or reasoning.always_opens_answer):
            stages |= self._marker(ReplyPart.ANSWER_OPENING) if self.may_answer else {}
            if reasoning.preamble_opening and self.calls and self.may_answer and not self.answer:
                stages |= self._marker(ReplyPart.PREAMBLE_OPENING)
        elif self.may_answer:
            stages = self._answer(done, tokens)
            if not self.answer:  # Free text finds the start of the other parts itself.
                return stages
        may_resume = reasoning and reasoning.always_opens_answer and tokens < self.reasoning_tokens
        if self.invites_reasoning and (may_resume or not has_reasoned):
            stages |= self._marker(ReplyPart.REASONING_OPENING)
        return stages | self._block()

    def _answer(self, done: Sequence[ReplyPart], tokens: int) -> OpenStages:
        if self.answer:
            room = None if self.close_within is None else self.close_within - tokens
            return {ReplyPart.ANSWER: self.answer.guide(None, room)}
        markers, reasoning = self.markers, self.markers.reasoning
        triggers = [markers.call_trigger(ReplyPart.CALLS if self.calls else None)] * self.has_tools
        if reasoning and ReplyPart.ANSWER_OPENING in done:
            triggers.append(markers.trigger(reasoning.answer_closing, ReplyPart.ANSWER_CLOSING))
        elif reasoning and ReplyPart.REASONING_CLOSING not in done:
            triggers.append(markers.trigger(reasoning.opening, ReplyPart.REASONING_OPENING, only_first=True))
        return {
            ReplyPart.ANSWER: FreeText(markers.call_vocabulary, markers.any_token, triggers, is_free=True)
        }

    def _block(self) -> OpenStages:
        if not self.calls or self.markers.call_opening is None:
            return self._calls()
        return {ReplyPart.CALL_OPENING: self._one_of([self.markers.call_opening])}

    def _calls(self) -> OpenStages:
        return {ReplyPart.CALLS: self.calls.guide()} if self.calls else {}

    def _reasoning(self, spent: int = 0) -> OpenStages:
        if (budget := self.reasoning_tokens - spent) <= 0:
            return self._marker(ReplyPart.REASONING_CLOSING)
        return self._text_until(ReplyPart.REASONING, ReplyPart.REASONING_CLOSING, budget)

    def _text_until(self, part: ReplyPart, closing: ReplyPart, budget: int | None = None) -> OpenStages:
        """A model that would end its turn here gets the closing marker instead, and goes on after it."""
        markers = self.markers
        triggers = [markers.trigger(self._text_of(closing), closing)]
        triggers += [Trigger(closing, token, None, False) for token in markers.vocabulary.end_tokens]
        return {part: FreeText(markers.vocabulary, markers.any_token, triggers, False, budget)}

    def _marker(self, part: ReplyPart) -> OpenStages:
        return {part: Marker(self.markers.tokens(self._text_of(part)), self.markers.vocabulary)}

    def _text_of(self, marker: ReplyPart) -> str:
        reasoning = self.markers.reasoning
        assert reasoning
        return {
            ReplyPart.REASONING_OPENING: reasoning.opening,
            ReplyPart.REASONING_CLOSING: reasoning.closing,
            ReplyPart.PREAMBLE_OPENING: reasoning.preamble_opening,
            ReplyPart.PREAMBLE_CLOSING: reasoning.closing,
            ReplyPart.ANSWER_OPENING: reasoning.answer_opening,
            ReplyPart.ANSWER_CLOSING: reasoning.answer_closing,
        }[marker]

    def _newline(self) -> OpenStages:
        return {ReplyPart.NEWLINE: self._one_of(self.markers.line_breaks)}

    def _end(self) -> OpenStages:
        return {ReplyPart.END: self._one_of(self.markers.turn_ends)}

    def _one_of(self, tokens: Sequence[int]) -> TokenConstraint:
        return OneToken(tokens, self.markers.vocabulary)
