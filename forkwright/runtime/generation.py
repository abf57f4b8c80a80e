"""The job behind `gen`: draws tokens, scores them, and reports the text as it becomes final."""

from collections.abc import Callable
from typing import NamedTuple

from forkwright.protocol.errors import ModelError
from forkwright.protocol.events import Alternatives, Delta, Details, Usage
from forkwright.protocol.operations import Generate
from forkwright.protocol.step import Answer, Question
from forkwright.runtime.lookahead import Lookahead
from forkwright.runtime.sequence import Sequence
from forkwright.runtime.text.output import Output
from forkwright.runtime.text.transcript import Text, Tokens, Transcript
from forkwright.runtime.writer import Writer


class Score(NamedTuple):
    logprob: float
    top: Alternatives


class Generation:
    """`request.sampling` has its defaults filled in. The sequence and the writer share one list of tokens."""

    def __init__(
        self, request: Generate, writer: Writer, sequence: Sequence, report: Callable[[Delta], None] | None
    ) -> None:
        sampling = self._sampling = request.sampling
        self.sequence = sequence
        self.writer = writer
        self._id = request.id
        self._report = report
        self._reported = 0
        self._output = Output(sampling.stop or (), bool(sampling.include_stop_str_in_output))
        self._scores_prompt = sampling.prompt_logprobs is not None
        self._is_scored = bool(sampling.logprobs or sampling.top_logprobs or self._scores_prompt)
        self._first_scored = 1 if self._scores_prompt else writer.rules.base
        self._scores: list[Score] = []
        self._lookahead: Lookahead | None = None
        writer.begin()
        self._catch_up()

    @property
    def finished(self) -> bool:
        return bool(self.writer.finish_reason) and self._unscored >= len(self.writer.tokens)

    @property
    def is_about_to_draw(self) -> bool:
        """Whether the prompt is read, and a token has been taken since guesses were last made."""
        is_read = self.sequence.computed >= self.writer.rules.base
        return is_read and self._lookahead is None and not self.writer.finish_reason

    @property
    def lookahead(self) -> Lookahead:
        if self._lookahead is None:
            self._lookahead = Lookahead(self.writer)
        return self._lookahead

    def wanted(self, start: int, stop: int) -> list[int]:
        known = len(self.writer.tokens)
        stop = min(stop, known - 1) if self.writer.finish_reason else stop
        positions = range(max(start, self.sequence.wanted_from), stop)
        return [p for p in positions if self._is_scored or p < known or p in self.lookahead.draws]

    def question(self, position: int) -> Question:
        tokens = self.writer.tokens
        in_prompt = position + 1 < self.writer.rules.base
        top = (self._sampling.prompt_logprobs if in_prompt else self._sampling.top_logprobs) or 0
        if position + 1 < len(tokens):
            return Question(targets=[tokens[position + 1]], top=top)
        if draw := self.lookahead.draws.get(position):
            return Question(draw, logprob=self._is_scored, top=top)
        return Question(targets=[self.lookahead.draft[position + 1 - len(tokens)]], top=top)

    def commit(self, answers: dict[int, Answer]) -> None:
        writer, draft = self.writer, self.sequence.draft
        known, rewinds = len(writer.tokens), writer.rewinds
        for position, answer in answers.items():
            guessed = max(position + 1 - known, 0)
            if writer.tokens[known : known + guessed] != draft[:guessed] or writer.rewinds != rewinds:
                break
            if position + 1 < len(writer.tokens):
                self._scores.append(Score(answer.targets[0], list(answer.top)))
            elif not writer.finish_reason:
                self._take(answer)
        self._catch_up()

    def usage(self) -> Usage:
        writer = self.writer
        prompt_tokens = writer.rules.base + (writer.rules.healed is not None and writer.rules.space is None)
        return Usage(
            prompt_tokens=prompt_tokens,
            cached_tokens=min(self.sequence.cached_tokens or 0, prompt_tokens),
            generated_tokens=len(writer.tokens) - writer.output_start + writer.chose_to_end,
            forced_tokens=sum(position >= writer.output_start for position in writer.forced),
            computed_tokens=self.sequence.computed_tokens,
        )

    def details(self) -> Details:
        writer = self.writer
        output = self._delta(self._output.text, 0, len(self._output))
        prompt_scores = self._scores[: writer.rules.base - self._first_scored]
        steered = bool(writer.guide and writer.guide.steered)
        return Details(
            text=output.text,
            finish_reason="length" if steered else writer.finish_reason or "length",
            token_ids=output.token_ids,
            logprobs=output.logprobs,
            top_logprobs=output.top_logprobs,
            prompt_token_ids=writer.tokens[: writer.rules.base] if self._scores_prompt else [],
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
        start, rules = self.writer.output_start, self.writer.rules
        count, text = self._output.whole_tokens()
        first, replaced = start, rules.healed if start == rules.base else None
        if rules.space is not None and count:
            first, replaced = rules.base, rules.space
        ids = tuple(self.writer.tokens[first : start + count])
        return Tokens(text, ids, replaced), Text(self._output.text[len(text) :], heals=False)

    @property
    def _unscored(self) -> int:
        """The first token that still lacks a wanted log-probability."""
        return self._first_scored + len(self._scores) if self._is_scored else len(self.writer.tokens)

    def _take(self, answer: Answer) -> None:
        if answer.token < 0:
            raise ModelError("The model's logits are not numbers: its weights are damaged, or overflowed")
        if self._is_scored:
            self._scores.append(Score(answer.logprob, list(answer.top)))
        self._lookahead = None
        self.writer.take(answer.token)
        del self._scores[len(self.writer.tokens) - self._first_scored :]
        self._write_output()

    def _catch_up(self) -> None:
        self._write_output()
        self._report_progress()
        writer = self.writer
        self.sequence.wanted_from = len(writer.tokens) if self.finished else self._unscored - 1
        if writer.healing is not None and not writer.finish_reason and not self._lookahead:
            self.lookahead.guess(writer.healing)  # Most often it stays, and then healing costs no step.
        self.sequence.draft = self._lookahead.draft if self._lookahead else []

    def _write_output(self) -> None:
        writer = self.writer
        for position in range(writer.output_start + len(self._output), min(writer.settled, self._unscored)):
            if self._output.stopped:
                return
            may_stop = len(self._output) >= (self._sampling.min_tokens or 0)
            self._output.add(self._text_of(position), may_stop)
            if self._output.stopped:
                writer.finish_reason = "stop"

    def _text_of(self, position: int) -> bytes:
        """Asked once for each settled token, in order."""
        rules = self.writer.rules
        piece = rules.vocabulary.token_bytes[self.writer.tokens[position]]
        if position == rules.base and rules.healed is not None:
            return piece[len(rules.vocabulary.token_bytes[rules.healed]) :]
        return piece.removeprefix(b" ") if position == rules.base and rules.space is not None else piece

    def _report_progress(self) -> None:
        if self._report:
            text, count = self._output.release(final=self.finished)
            if text or count > self._reported:
                self._report(self._new_delta(text, self._reported, count))
                self._reported = max(count, self._reported)

    def _new_delta(self, text: str, first: int, last: int) -> Delta:
        return self._delta(text, first, last)

    def _delta(self, text: str, first: int, last: int) -> Delta:
        start, stop = self.writer.output_start + first, self.writer.output_start + last
        scores = self._scores[start - self._first_scored : stop - self._first_scored]
        top = [score.top for score in scores] if self._sampling.top_logprobs else []
        return Delta(self._id, text, self.writer.tokens[start:stop], [score.logprob for score in scores], top)
