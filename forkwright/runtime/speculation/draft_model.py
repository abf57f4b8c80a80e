"""Draft tokens from a smaller model, which runs on an engine of its own, with its own pages."""

from dataclasses import replace
from weakref import WeakKeyDictionary

from forkwright.grammar.vocabulary import Vocabulary
from forkwright.protocol.errors import InputError
from forkwright.protocol.step import LogitsRequest, SamplerOutput
from forkwright.runtime.engine.engine import Engine
from forkwright.runtime.engine.sequence import Sequence
from forkwright.runtime.engine.step import Step
from forkwright.runtime.models import Checkpoint, load_runner, step_tokens
from forkwright.runtime.options import RunnerOptions
from forkwright.runtime.speculation.cost_model import AcceptanceRate, DraftToken
from forkwright.runtime.speculation.draft import MAX_DRAFT_TOKENS, DraftState
from forkwright.runtime.text.processor import TextProcessor

_PRIOR = 0.7
_POOL_TOKENS = 32_768
"""Speculation pays only while few sequences run, so the pool need not hold many."""


class DraftJob:
    """A job for the draft model. It samples with the target's random keys, so that they often agree."""

    may_run_ahead = False

    def __init__(self, draft: DraftState, rate: AcceptanceRate, cost: float) -> None:
        self._draft = draft
        self._rate = rate
        self._cost = cost
        self._lookahead = draft.generation.lookahead
        tokens = self._lookahead.tokens
        self.sequence = Sequence(tokens.copy(), len(tokens) - 1, draft.generation.sequence.namespace)
        self.finished = False

    def wanted(self, start: int, stop: int) -> list[int]:
        return [stop - 1] if stop == len(self.sequence.tokens) else []

    def logits_request(self, position: int) -> LogitsRequest:
        return LogitsRequest(self._lookahead.next_sampling_params)

    def commit(self, outputs: dict[int, SamplerOutput]) -> None:
        for position, output in outputs.items():
            if output.token >= 0:
                self._draft.add(DraftToken(position + 1, output.token, self._rate))
            self.finished = output.token < 0 or not self._draft.is_worthwhile(self._rate, self._cost)
            if not self.finished:
                self.sequence.tokens = self._lookahead.tokens.copy()
            self.sequence.wanted_from = len(self.sequence.tokens) - (not self.finished)


class ModelProposer:
    def __init__(self, name: str, target: Checkpoint, vocabulary: Vocabulary, options: RunnerOptions) -> None:
        checkpoint = Checkpoint.open(name)
        own = TextProcessor.load(checkpoint.name, checkpoint.vocabulary_size).vocabulary
        if own.token_bytes != vocabulary.token_bytes:
            raise InputError(
                f"The draft model {checkpoint.name!r} has another vocabulary than {target.name!r}"
            )
        pool = min(options.kv_cache_tokens or _POOL_TOKENS, _POOL_TOKENS)
        self._runner = load_runner(checkpoint, replace(options, kv_cache_tokens=pool, host_cache_tokens=None))
        self._engine = Engine(self._runner, step_tokens(options))
        self._longest = min(self._engine.scheduler.capacity, checkpoint.max_context)
        self._cost = checkpoint.summary.active_parameters / target.summary.active_parameters
        self._rates: WeakKeyDictionary[DraftState, AcceptanceRate] = WeakKeyDictionary()

    def observe(self, step: Step, drafts: list[DraftState]) -> None:
        """It needs only the tokens."""

    def extend(self, drafts: list[DraftState]) -> None:
        """A long prompt is prefilled over several calls, so that the target's steps are not held up."""
        for draft in drafts:
            self._rates.setdefault(draft, AcceptanceRate(_PRIOR)).relax()
        jobs = [
            DraftJob(draft, self._rates[draft], self._cost) for draft in drafts if self._should_draft(draft)
        ]
        self._engine.run_briefly(jobs, MAX_DRAFT_TOKENS)

    def close(self) -> None:
        self._runner.close()

    def _should_draft(self, draft: DraftState) -> bool:
        config = draft.generation.state.config
        fits = len(draft.generation.lookahead.tokens) + min(config.max_tokens, 256) < self._longest
        return fits and draft.is_worthwhile(self._rates[draft], self._cost)
