"""The generation job for a reply, which separates reasoning and tool calls from the answer's text."""

from collections.abc import Callable

from msgspec.structs import replace

from forkwright.protocol.events import Delta, Details, FieldDetails, Usage
from forkwright.protocol.operations import Generate
from forkwright.protocol.spans import locate
from forkwright.protocol.transcript import Piece, Text, Tokens, Transcript, Turn
from forkwright.runtime.decoding.generation import Generation
from forkwright.runtime.decoding.state import DecodeState
from forkwright.runtime.engine.sequence import Sequence
from forkwright.runtime.replies.constraint import ReplyConstraint
from forkwright.runtime.replies.parser import ReplyParser
from forkwright.runtime.replies.stages import ReplyPart


class ReplyGeneration(Generation):
    _parses_text = True

    def __init__(
        self,
        request: Generate,
        state: DecodeState,
        sequence: Sequence,
        report: Callable[[Delta], None] | None,
    ) -> None:
        assert isinstance(state.constraint, ReplyConstraint)
        self._reply_constraint = state.constraint
        self._markers = state.constraint.plan.markers
        self._parser = ReplyParser(state.config.sampler.key(state.config.base), state.constraint.plan.calls)
        self._reasoning_tokens = 0
        super().__init__(request, state, sequence, report)

    def usage(self) -> Usage:
        return replace(super().usage(), reasoning_tokens=self._reasoning_tokens)

    def details(self) -> Details:
        details, calls = super().details(), self._parser.calls
        reason = "tool_calls" if calls and details.finish_reason == "stop" else details.finish_reason
        spans = locate(self._reply_constraint.quoted_arguments(len(calls)), self._source)
        fields = details.fields | {pointer: FieldDetails(span=span) for pointer, span in spans.items()}
        return replace(
            details, finish_reason=reason, reasoning=self._parser.reasoning, tool_calls=calls, fields=fields
        )

    def extend(self, transcript: Transcript) -> Transcript:
        calls, reasoning = tuple(self._parser.calls), self._parser.reasoning
        written, rest = self._pieces()
        content = self._answer(written, self._output.text.rstrip() if calls else self._output.text)
        if not (calls or reasoning):
            if self._markers.reasoning and self._markers.reasoning.always_opens_answer:
                return transcript.skip_reasoning().append(content)
            return transcript.append(self._with_full_text(written)).append(rest)
        prefill = transcript.turns[-1].pieces
        # The generated ids would lack the prefill, or show a repeated call.
        verbatim = () if prefill or self._parser.has_repeated else (self._with_full_text(written), rest)
        turn = Turn("assistant", (*prefill, content), calls, None, reasoning, verbatim)
        return transcript.without_open_turn().add(turn)

    def _answer(self, written: Tokens, text: str) -> Piece:
        """The answer as the ids that were generated, if `text` is all of their text."""
        part_of = self._reply_constraint.part_of
        ids = tuple(token for index, token in enumerate(written.ids) if part_of(index) is ReplyPart.ANSWER)
        is_whole = text and self.state.config.vocabulary.join(ids) == text.encode()
        return Tokens(text, ids) if is_whole else Text(text)

    def _with_full_text(self, written: Tokens) -> Tokens:
        """Set the text of `written` to that of all its parts, including reasoning and tool calls."""
        text = self.state.config.vocabulary.join(written.ids).decode(errors="ignore")
        return replace(written, text=text if written.replaces is None else text.removeprefix(" "))

    def _text_of(self, position: int) -> bytes:
        piece, config = super()._text_of(position), self.state.config
        match self._reply_constraint.part_of(position - config.base):
            case ReplyPart.ANSWER | ReplyPart.PREAMBLE:
                return piece
            case ReplyPart.REASONING:
                self._parser.add_reasoning(piece)
                self._reasoning_tokens += 1
            case ReplyPart.CALLS:
                self._parser.add_calls(self._markers.call_vocabulary.token_bytes[self.state.tokens[position]])
                if self._parser.has_repeated:
                    self.state.stop()
        return b""

    def _new_delta(self, text: str, first: int, last: int) -> Delta:
        reasoning, calls = self._parser.release(self.finished)
        return replace(super()._new_delta(text, first, last), reasoning=reasoning, tool_calls=calls)
