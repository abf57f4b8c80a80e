"""The job behind `gen`: it samples tokens, scores them, and streams their text once it is final."""

from collections.abc import Callable

from msgspec.structs import replace

from forkwright.grammar.masks import allows
from forkwright.protocol.errors import ModelError
from forkwright.protocol.events import Delta, Details, FieldDetails, Usage
from forkwright.protocol.operations import Generate
from forkwright.protocol.spans import locate
from forkwright.protocol.step import LogitsRequest, Mask, SamplerOutput
from forkwright.protocol.transcript import Text, Tokens, Transcript
from forkwright.runtime.decoding.confidence import ALTERNATIVES, Judge, Score
from forkwright.runtime.decoding.lookahead import Lookahead
from forkwright.runtime.decoding.state import DecodeState
from forkwright.runtime.engine.sequence import Sequence
from forkwright.runtime.text.detokenizer import Detokenizer

_DETOKENIZED_AT_ONCE = 64
"""Where nothing reads the text before its end. In a large batch, that is quicker than one at a time."""


class Generation:
    """`request.sampling` has its defaults filled in. `sequence` and `state` share one list of tokens."""

    _parses_text = False

    def __init__(
        self,
        request: Generate,
        state: DecodeState,
        sequence: Sequence,
        on_delta: Callable[[Delta], None] | None,
    ) -> None:
        sampling = self._sampling = request.sampling
        self.sequence = sequence
        self.state = state
        self._id = request.id
        self._on_delta = on_delta
        self._reported_tokens = 0
        self._detokenized_at_once = (
            1 if on_delta or sampling.stop or self._parses_text else _DETOKENIZED_AT_ONCE
        )
        self._output = Detokenizer(sampling.stop or (), bool(sampling.include_stop_str_in_output))
        self._scores_prompt = sampling.prompt_logprobs is not None
        self._is_scored = bool(sampling.logprobs or sampling.top_logprobs or self._scores_prompt)
        self._first_scored = 1 if self._scores_prompt else state.config.base
        self._scores: list[Score] = []
        self._is_judged = self._is_scored and request.constraint is not None
        self._source = request.source or ""
        self._token_texts: list[bytes] = []
        self._lookahead: Lookahead | None = None
        self._mask: Mask | None = None
        """That of the token being sampled, where there is no lookahead."""
        self._top = max(sampling.top_logprobs or 0, ALTERNATIVES if self._is_judged else 0)
        state.begin()
        self._detokenize()
        self._update_sequence()

    @property
    def finished(self) -> bool:
        return bool(self.state.finish_reason) and self._unscored >= len(self.state.tokens)

    @property
    def is_ready_to_draft(self) -> bool:
        """Whether prefill is done, and a token has been accepted since the last draft was made."""
        is_prefilled = self.sequence.computed >= self.state.config.base
        is_waiting = self._lookahead is not None or self.sequence.is_in_flight
        return is_prefilled and not is_waiting and not self.state.finish_reason

    @property
    def may_run_ahead(self) -> bool:
        return not self.state.finish_reason and self.state.tokens_left > 1

    @property
    def lookahead(self) -> Lookahead:
        if self._lookahead is None:
            self._lookahead = Lookahead(self.state)
        return self._lookahead

    def wanted(self, start: int, stop: int) -> list[int]:
        known = len(self.state.tokens)
        if stop == known == self.sequence.wanted_from + 1 and not self.state.finish_reason:
            return [known - 1]  # Nearly every step of decoding.
        stop = min(stop, known - 1) if self.state.finish_reason else stop
        positions = range(max(start, self.sequence.wanted_from), stop)
        if self._is_scored or stop <= known:
            return list(positions)
        return [at for at in positions if at < known or self.lookahead.samples_at(at)]

    def logits_request(self, position: int) -> LogitsRequest:
        state, lookahead, top = self.state, self._lookahead, self._top
        if position + 1 < len(state.tokens):
            top = self._sampling.prompt_logprobs or 0 if position + 1 < state.config.base else top
            return LogitsRequest(targets=[state.tokens[position + 1]], top=top)
        if lookahead and not lookahead.samples_at(position):
            return LogitsRequest(targets=[lookahead.draft[position + 1 - len(state.tokens)]], top=top)
        params = lookahead.sampling_params(position) if lookahead else state.sampling_params()
        self._mask = params.mask
        return LogitsRequest(params, self._is_scored, (), top)

    def commit(self, outputs: dict[int, SamplerOutput]) -> None:
        """Accept sampled tokens up to the first that differs from the draft, or the first rollback."""
        state, draft = self.state, self.sequence.draft
        known, rollbacks = len(state.tokens), state.rollbacks
        lookahead, has_new_scores = self._lookahead, False
        for position, output in outputs.items():
            if position >= known and (
                state.rollbacks != rollbacks
                or state.tokens[known : position + 1] != draft[: position + 1 - known]
            ):
                break
            if position + 1 < len(state.tokens):
                token, top = state.tokens[position + 1], list(output.top)
                self._scores.append(Score(token, output.targets[0], top, bool(top) and top[0][0] != token))
                has_new_scores = True
            elif not state.finish_reason:
                self._accept(output, lookahead.sampling_params(position).mask if lookahead else self._mask)
        if has_new_scores:
            self._detokenize()
        self._update_sequence()

    def usage(self) -> Usage:
        state = self.state
        prompt_tokens = state.config.base + (state.config.healed is not None and state.config.space is None)
        return Usage(
            prompt_tokens=prompt_tokens,
            cached_tokens=min(self.sequence.cached_tokens or 0, prompt_tokens),
            generated_tokens=len(state.tokens) - state.output_start + state.sampled_end_token,
            forced_tokens=sum(position >= state.output_start for position in state.forced),
            computed_tokens=self.sequence.computed_tokens,
        )

    def details(self) -> Details:
        state = self.state
        output = self._delta(self._output.text, 0, len(self._output))
        prompt_scores = self._scores[: state.config.base - self._first_scored]
        steered = bool(state.constraint and state.constraint.steered)
        fields = self._fields()
        confidence = fields[""].confidence if fields else None
        if output.text.startswith(("{", "[")) and len(fields) > 1:
            del fields[""]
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
            confidence=confidence,
            fields=fields,
            steered=steered,
            stop_string=self._output.stop_string,
            usage=self.usage(),
        )

    def extend(self, transcript: Transcript) -> Transcript:
        written, rest = self._pieces()
        return transcript.append(written).append(rest)

    def _fields(self) -> dict[str, FieldDetails]:
        state = self.state
        if not (self._is_judged and state.constraint and self._output.text) or state.is_cut:
            return {}
        scores = self._scores[state.output_start - self._first_scored :][: len(self._token_texts)]
        values = state.constraint.values()
        fields = Judge(self._token_texts, scores, state.config.vocabulary.token_bytes).fields(values)
        spans = locate({one.pointer: one.quote for one in values if one.quote}, self._source)
        return fields | {pointer: replace(fields[pointer], span=span) for pointer, span in spans.items()}

    def _pieces(self) -> tuple[Tokens, Text]:
        """The output for the transcript: its ids, then the rest of a token that a stop string cut."""
        start, config = self.state.output_start, self.state.config
        count, text = self._output.whole_tokens()
        first, replaced = start, config.healed if start == config.base else None
        if config.space is not None and count:
            first, replaced = config.base, config.space
        ids = tuple(self.state.tokens[first : start + count])
        return Tokens(text, ids, replaced), Text(self._output.text[len(text) :], heals=False)

    @property
    def _unscored(self) -> int:
        """The position of the first token whose log-probability is wanted and not yet known."""
        return self._first_scored + len(self._scores) if self._is_scored else len(self.state.tokens)

    def _accept(self, output: SamplerOutput, mask: Mask | None) -> None:
        if output.token < 0:
            raise ModelError("The model's logits are not numbers: its weights are damaged, or overflowed")
        if self._is_scored:
            is_top_forbidden = mask is not None and bool(output.top) and not allows(mask, output.top[0][0])
            self._scores.append(Score(output.token, output.logprob, list(output.top), is_top_forbidden))
        state, self._lookahead = self.state, None
        state.take(output.token)
        if state.rollbacks:
            del self._scores[len(state.tokens) - self._first_scored :]
        if state.finish_reason or not len(state.tokens) % self._detokenized_at_once:
            self._detokenize()

    def _update_sequence(self) -> None:
        if self._on_delta:
            self._report_progress(self._on_delta)
        state, sequence = self.state, self.sequence
        sequence.wanted_from = (
            len(state.tokens) if state.finish_reason and self.finished else self._unscored - 1
        )
        if state.healing is not None and not state.finish_reason and not self._lookahead:
            # The healed token is usually sampled again. As a draft token it then costs no extra step.
            self.lookahead.add_draft_token(state.healing)
        if self._lookahead or sequence.draft:
            sequence.draft = self._lookahead.draft if self._lookahead else []

    def _detokenize(self) -> None:
        state, texts = self.state, self._token_texts
        for position in range(state.output_start + len(texts), min(state.settled, self._unscored)):
            if state.is_stopped:
                return
            texts.append(self._text_of(position))
            self._output.add(texts[-1], position - state.output_start >= (self._sampling.min_tokens or 0))
            if self._sampling.stop:
                self._check_stop(position)

    def _check_stop(self, position: int) -> None:
        if (end := self.state.output_start + self._output.tokens_before_stop()) <= position:
            self.sequence.checkpoints.add(end)  # The next call goes on from before the stop string.
        if self._output.stopped:
            self.state.stop()

    def _text_of(self, position: int) -> bytes:
        """A settled token's part of the output text. It is called once for each token, in order."""
        config = self.state.config
        piece = config.vocabulary.token_bytes[self.state.tokens[position]]
        if position == config.base and config.healed is not None:
            return piece[len(config.vocabulary.token_bytes[config.healed]) :]
        return piece.removeprefix(b" ") if position == config.base and config.space is not None else piece

    def _report_progress(self, on_delta: Callable[[Delta], None]) -> None:
        text, count = self._output.take_delta(final=self.finished)
        delta = self._new_delta(text, self._reported_tokens, count)
        if text or count > self._reported_tokens or delta.tool_calls:
            on_delta(delta)
            self._reported_tokens = max(count, self._reported_tokens)

    def _new_delta(self, text: str, first: int, last: int) -> Delta:
        return self._delta(text, first, last)

    def _delta(self, text: str, first: int, last: int) -> Delta:
        start, stop = self.state.output_start + first, self.state.output_start + last
        scores = self._scores[start - self._first_scored : stop - self._first_scored]
        count = self._sampling.top_logprobs
        top = [score.top[:count] for score in scores] if count else []
        return Delta(self._id, text, self.state.tokens[start:stop], [score.logprob for score in scores], top)
