"""Beam search. Each beam is a sequence of its own, and finds its parent's pages in the radix tree."""

from dataclasses import dataclass
from heapq import nlargest
from operator import attrgetter, itemgetter

from forkwright.grammar.masks import tokens_of
from forkwright.protocol.errors import ConstraintError, InputError
from forkwright.protocol.events import Beam, Details, Usage
from forkwright.protocol.sampling import Sampling
from forkwright.protocol.step import LogitsRequest, SamplerOutput
from forkwright.runtime.decoding.state import DecodeState
from forkwright.runtime.engine.sequence import Sequence, SequenceFactory

_UNSUPPORTED = (
    "stop",
    "logit_bias",
    "presence_penalty",
    "frequency_penalty",
    "top_logprobs",
    "prompt_logprobs",
)


@dataclass(frozen=True)
class Hypothesis:
    state: DecodeState
    logprobs: tuple[float, ...] = ()
    total: float = 0.0


class Expansion:
    """The job that finds a hypothesis's most probable next tokens, among those that its grammar allows."""

    may_run_ahead = False

    def __init__(self, hypothesis: Hypothesis, sequence: Sequence, count: int) -> None:
        self.hypothesis = hypothesis
        self.sequence = sequence
        self.options: list[tuple[int, float]] = []
        self.finished = False
        self._count = count
        self._allowed: list[int] = []

    def wanted(self, start: int, stop: int) -> list[int]:
        return [stop - 1] if stop == len(self.sequence.tokens) else []

    def logits_request(self, position: int) -> LogitsRequest:
        constraint = self.hypothesis.state.constraint
        self._allowed = tokens_of(constraint.mask()).tolist() if constraint else []
        return LogitsRequest(targets=self._allowed, top=0 if constraint else self._count)

    def commit(self, outputs: dict[int, SamplerOutput]) -> None:
        for output in outputs.values():
            scored = output.top or zip(self._allowed, output.targets, strict=True)
            self.options = nlargest(self._count, scored, key=itemgetter(1))
            self.sequence.wanted_from, self.finished = len(self.sequence.tokens), True


class BeamSearch:
    """Ranks beams and stops as transformers does by default."""

    def __init__(self, state: DecodeState, sampling: Sampling) -> None:
        if refused := [name for name in _UNSUPPORTED if getattr(sampling, name) not in (None, (), {}, 0.0)]:
            raise InputError(f"Beam search ranks by the model's own probabilities, and takes no {refused[0]}")
        self._width = sampling.beam_width or 1
        self._length_penalty = 1.0 if sampling.length_penalty is None else sampling.length_penalty
        self._min_tokens = sampling.min_tokens or 0
        self._config = state.config
        self._running = [Hypothesis(state)] if state.config.max_tokens else []
        self._ended: list[Hypothesis] = []
        self._fallback = Hypothesis(state)
        """The best beam that `max_tokens` cut short under a grammar, reported if no beam is complete."""
        self._sequences: list[Sequence] = []

    @property
    def best(self) -> Hypothesis:
        return self._ended[0] if self._ended else self._fallback

    def expansions(self, new_sequence: SequenceFactory) -> list[Expansion]:
        """The next round's jobs; none once no running beam can beat the worst that has ended."""
        if not self._running or (
            len(self._ended) == self._width and self._score(self._running[0]) <= self._score(self._ended[-1])
        ):
            return []
        # Enough candidates to fill every beam, even if all the end tokens are among the best.
        count = self._width * (1 + max(len(self._config.endings), 1))
        self._sequences = [new_sequence(one.state.tokens, len(one.state.tokens) - 1) for one in self._running]
        return [Expansion(*pair, count) for pair in zip(self._running, self._sequences, strict=True)]

    def advance(self, expansions: list[Expansion]) -> None:
        options = [
            (job.hypothesis.total + logprob, job.hypothesis, token, logprob)
            for job in expansions
            for token, logprob in job.options
            if not self._ends_too_soon(job.hypothesis, token)
        ]
        self._running, rank = [], 0
        for total, parent, token, logprob in sorted(options, key=itemgetter(0), reverse=True):
            if len(self._running) < self._width and (state := _extended(parent.state, token)):
                self._place(Hypothesis(state, (*parent.logprobs, logprob), total), rank)
                rank += 1
        self._ended = nlargest(self._width, self._ended, key=self._score)

    def round_usage(self) -> Usage:
        computed = Usage(computed_tokens=sum(map(attrgetter("computed_tokens"), self._sequences)))
        if len(self._sequences[0].tokens) > self._config.base:
            return computed
        return computed + Usage(self._config.base, self._sequences[0].cached_tokens or 0)

    def details(self) -> Details:
        beams = [self._beam(one) for one in self._ended or [self._fallback]]
        best, text, ids = self.best, beams[0].text, beams[0].token_ids
        reason, logprobs = best.state.finish_reason or "length", list(best.logprobs[: len(ids)])
        return Details(
            text, reason, ids, logprobs, beams=beams, usage=Usage(generated_tokens=len(best.logprobs))
        )

    def _place(self, hypothesis: Hypothesis, rank: int) -> None:
        state = hypothesis.state
        if not state.finish_reason:
            self._running.append(hypothesis)
        elif state.is_cut:
            self._fallback = self._fallback if self._fallback.logprobs else hypothesis
        elif rank < self._width:
            self._ended.append(hypothesis)

    def _ends_too_soon(self, hypothesis: Hypothesis, token: int) -> bool:
        is_short = len(hypothesis.logprobs) < self._min_tokens
        return is_short and hypothesis.state.is_free and token in self._config.endings

    def _score(self, hypothesis: Hypothesis) -> float:
        return float(hypothesis.total / max(len(hypothesis.logprobs), 1) ** self._length_penalty)

    def _beam(self, hypothesis: Hypothesis) -> Beam:
        ids = hypothesis.state.tokens[self._config.base :]
        return Beam(self._config.vocabulary.join(ids).decode(errors="replace"), ids, self._score(hypothesis))


def _extended(parent: DecodeState, token: int) -> DecodeState | None:
    """None if the token causes a rollback: other beams already cover the alternatives."""
    state = parent.fork()
    try:
        state.take(token)
    except ConstraintError:
        return None
    return state if state.rollbacks == parent.rollbacks else None
