"""The job behind `gen`: draws tokens, scores them, and reports the text as it becomes final."""

from collections.abc import Callable
from typing import NamedTuple

from forkwright.protocol.errors import ModelError
from forkwright.protocol.events import Alternatives, Delta, Details, Usage
from forkwright.protocol.operations import Generate
from forkwright.protocol.step import LogitsRequest, SamplerOutput
from forkwright.runtime.decoding.lookahead import Lookahead
from forkwright.runtime.decoding.state import DecodeState
from forkwright.runtime.engine.sequence import Sequence
from forkwright.runtime.text.detokenizer import Detokenizer
from forkwright.runtime.text.transcript import Text, Tokens, Transcript


class Score(NamedTuple):
    logprob: float
    top: Alternatives


class Generation:
    """`request.sampling` has its defaults filled in. The sequence and the writer share one list of tokens."""

    def __init__(
        self,
        request: Generate,
        state: DecodeState,
        sequence: Sequence,
        report: Callable[[Delta], None] | None,
    ) -> None:
        sampling = self._sampling = request.sampling
        self.sequence = sequence
        self.state = state
        self._id = request.id
        self._report = report
        self._reported = 0
        self._output = Detokenizer(sampling.stop or (), bool(sampling.include_stop_str_in_output))
        self._scores_prompt = sampling.prompt_logprobs is not None
        self._is_scored = bool(sampling.logprobs or sampling.top_logprobs or self._scores_prompt)
        self._first_scored = 1 if self._scores_prompt else state.config.base
        self._scores: list[Score] = []
        self._lookahead: Lookahead | None = None
        state.begin()
        self._catch_up()

    @property
    def finished(self) -> bool:
        return bool(self.state.finish_reason) and self._unscored >= len(self.state.tokens)

    @property
    def is_about_to_draw(self) -> bool:
        """Whether the prompt is read, and a token has been taken since guesses were last made."""
        is_read = self.sequence.computed >= self.state.config.base
        return is_read and self._lookahead is None and not self.state.finish_reason

    @property
    def lookahead(self) -> Lookahead:
        if self._lookahead is None:
            self._lookahead = Lookahead(self.state)
        return self._lookahead

    def wanted(self, start: int, stop: int) -> list[int]:
        known = len(self.state.tokens)
        stop = min(stop, known - 1) if self.state.finish_reason else stop
        positions = range(max(start, self.sequence.wanted_from), stop)
        return [p for p in positions if self._is_scored or p < known or p in self.lookahead.draws]

    def logits_request(self, position: int) -> LogitsRequest:
        tokens = self.state.tokens
        in_prompt = position + 1 < self.state.config.base
        top = (self._sampling.prompt_logprobs if in_prompt else self._sampling.top_logprobs) or 0
        if position + 1 < len(tokens):
            return LogitsRequest(targets=[tokens[position + 1]], top=top)
        if draw := self.lookahead.draws.get(position):
            return LogitsRequest(draw, logprob=self._is_scored, top=top)
        return LogitsRequest(targets=[self.lookahead.draft[position + 1 - len(tokens)]], top=top)

    def commit(self, answers: dict[int, SamplerOutput]) -> None:
        state, draft = self.state, self.sequence.draft
        known, rewinds = len(state.tokens), state.rewinds
        for position, answer in answers.items():
            guessed = max(position + 1 - known, 0)
            if state.tokens[known : known + guessed] != draft[:guessed] or state.rewinds != rewinds:
                break
            if position + 1 < len(state.tokens):
                self._scores.append(Score(answer.targets[0], list(answer.top)))
            elif not state.finish_reason:
                self._take(answer)
        self._catch_up()

    def usage(self) -> Usage:
        state = self.state
        prompt_tokens = state.config.base + (state.config.healed is not None and state.config.space is None)
        return Usage(
            prompt_tokens=prompt_tokens,
            cached_tokens=min(self.sequence.cached_tokens or 0, prompt_tokens),
            generated_tokens=len(state.tokens) - state.output_start + state.chose_to_end,
            forced_tokens=sum(position >= state.output_start for position in state.forced),
            computed_tokens=self.sequence.computed_tokens,
        )

    def details(self) -> Details:
        state = self.state
        output = self._delta(self._output.text, 0, len(self._output))
        prompt_scores = self._scores[: state.config.base - self._first_scored]
        steered = bool(state.constraint and state.constraint.steered)
        return Details(
            text=output.text,
            finish_reason="length" if steered else state.finish_reason or "length",
            token_ids=output.token_ids,
            logprobs=output.logprobs,
            top_logprobs=output.top_logprobs,
            prompt_token_ids=state.tokens[: state.config.base] if self._scores_prompt else [],
            prompt_logprobs=[None, *(score.logprob for score in prompt_scores)]
            if self._scores_prompt
            else [],
            prompt_top_logprobs=[[], *(score.top for score in prompt_scores)] if self._scores_prompt else [],
            steered=steered,
            usage=self.usage(),
        )

    def extend(self, transcript: Transcript) -> Transcript:
        written, rest = self._pieces()
        return transcript.append(written).append(rest)

    def _pieces(self) -> tuple[Tokens, Text]:
        """The output as context: its own ids, then any text left over from a token that a stop cut."""
        start, config = self.state.output_start, self.state.config
        count, text = self._output.whole_tokens()
        first, replaced = start, config.healed if start == config.base else None
        if config.space is not None and count:
            first, replaced = config.base, config.space
        ids = tuple(self.state.tokens[first : start + count])
        return Tokens(text, ids, replaced), Text(self._output.text[len(text) :], heals=False)

    @property
    def _unscored(self) -> int:
        """The first token that still lacks a wanted log-probability."""
        return self._first_scored + len(self._scores) if self._is_scored else len(self.state.tokens)

    def _take(self, answer: SamplerOutput) -> None:
        if answer.token < 0:
            raise ModelError("The model's logits are not numbers: its weights are damaged, or overflowed")
        if self._is_scored:
            self._scores.append(Score(answer.logprob, list(answer.top)))
        self._lookahead = None
        self.state.take(answer.token)
        del self._scores[len(self.state.tokens) - self._first_scored :]
        self._write_output()

    def _catch_up(self) -> None:
        self._write_output()
        self._report_progress()
        state = self.state
        self.sequence.wanted_from = len(state.tokens) if self.finished else self._unscored - 1
        if state.healing is not None and not state.finish_reason and not self._lookahead:
            self.lookahead.guess(state.healing)  # Most often it stays, and then healing costs no step.
        self.sequence.draft = self._lookahead.draft if self._lookahead else []

    def _write_output(self) -> None:
        state = self.state
        for position in range(state.output_start + len(self._output), min(state.settled, self._unscored)):
            if self._output.stopped:
                return
            may_stop = len(self._output) >= (self._sampling.min_tokens or 0)
            self._output.add(self._text_of(position), may_stop)
            if self._output.stopped:
                state.finish_reason = "stop"

    def _text_of(self, position: int) -> bytes:
        """Asked once for each settled token, in order."""
        config = self.state.config
        piece = config.vocabulary.token_bytes[self.state.tokens[position]]
        if position == config.base and config.healed is not None:
            return piece[len(config.vocabulary.token_bytes[config.healed]) :]
        return piece.removeprefix(b" ") if position == config.base and config.space is not None else piece

    def _report_progress(self) -> None:
        if self._report:
            text, count = self._output.release(final=self.finished)
            if text or count > self._reported:
                self._report(self._new_delta(text, self._reported, count))
                self._reported = max(count, self._reported)

    def _new_delta(self, text: str, first: int, last: int) -> Delta:
        return self._delta(text, first, last)

    def _delta(self, text: str, first: int, last: int) -> Delta:
        start, stop = self.state.output_start + first, self.state.output_start + last
        scores = self._scores[start - self._first_scored : stop - self._first_scored]
        top = [score.top for score in scores] if self._sampling.top_logprobs else []
        return Delta(self._id, text, self.state.tokens[start:stop], [score.logprob for score in scores], top)
