"""Draft tokens from a head that reads the model's hidden states, such as EAGLE-3 or Medusa."""

from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import islice
from typing import cast
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from forkwright.grammar.masks import allows
from forkwright.kernels.host_tier import HostTier
from forkwright.kernels.reference.sampling import exponential_noise
from forkwright.protocol.step import TokenSamplingParams
from forkwright.runtime.engine.step import Step
from forkwright.runtime.models.heads.runner import CONTEXT, STEP_ROWS, HeadInput, HeadOutput, HeadRunner
from forkwright.runtime.speculation.cost_model import AcceptanceRate, DraftToken
from forkwright.runtime.speculation.draft import MAX_DRAFT_TOKENS, DraftState

_RECENT_ROWS = STEP_ROWS
"""How far back a head reads: into the prompt, after steps without drafts, and when its context is full."""

_PRIOR = 0.6
_CONFIDENCE_LEVELS = 8


class _Context:
    """One generation's states from the model, and how many of them the head's slot holds."""

    def __init__(self, slot: int, rows: int) -> None:
        self.slot = slot
        self.stop = 0
        """The position after the last state."""
        self._states: deque[NDArray[np.float32]] = deque(maxlen=rows)
        self._unread = 0
        self._length = 0

    def add(self, start: int, states: list[NDArray[np.float32]]) -> None:
        """After a gap or a rollback, the head starts afresh."""
        if start != self.stop:
            self._states.clear()
            self._unread = self._length = 0
        self._states.extend(states)
        self._unread, self.stop = self._unread + len(states), start + len(states)

    def take_unread(self, tokens: list[int]) -> HeadInput:
        if self._unread > len(self._states) or self._length + self._unread + MAX_DRAFT_TOKENS > CONTEXT:
            self._unread, self._length = len(self._states), 0
        count, start = self._unread, self._length
        self._unread, self._length = 0, start + count
        return HeadInput(
            self.slot, start, tokens[-count:], np.stack([*islice(reversed(self._states), count)][::-1])
        )

    def is_ready(self, tokens: list[int]) -> bool:
        """Tokens that a grammar has forced have no states yet."""
        return self._unread > 0 and self.stop == len(tokens) - 1


class HeadProposer:
    def __init__(self, runner: HeadRunner, slots: int, cost: float) -> None:
        """`cost` is that of one token from the head, as a share of the model's step."""
        self._runner = runner
        self._slots = slots
        self._cost = cost
        self._contexts: WeakKeyDictionary[DraftState, _Context] = WeakKeyDictionary()
        self._typical = AcceptanceRate(_PRIOR)
        self._rates: defaultdict[bool, list[AcceptanceRate]] = defaultdict(_rates_by_confidence)
        """For greedy and for sampled text."""

    def observe(self, step: Step, drafts: list[DraftState]) -> None:
        exported = cast(HostTier, step.runner).exported
        assert exported
        rows: list[int] = []
        spans: dict[DraftState, range] = {}
        for draft in drafts:
            sequence = draft.generation.sequence
            if entry := step.entries.get(sequence):
                start = max(entry.chunk.start, len(sequence.tokens) - _RECENT_ROWS)
                if positions := range(start, sequence.computed):
                    spans[draft] = positions
                    rows += [entry.first_row + at - entry.chunk.start for at in positions]
        states = iter(exported(rows) if rows else ())  # In one copy from the device.
        for draft, positions in spans.items():
            self._context(draft, drafts).add(positions.start, list(islice(states, len(positions))))

    def extend(self, drafts: list[DraftState]) -> None:
        self._typical.relax()
        inputs = {
            draft: self._contexts[draft].take_unread(draft.generation.state.tokens)
            for draft in drafts
            if self._can_start(draft)
        }
        for depth in range(MAX_DRAFT_TOKENS if self._runner.is_recurrent else self._runner.stage_count):
            stage, following = 0 if self._runner.is_recurrent else depth, {}
            for batch in _batches(inputs):
                for draft, output in zip(
                    batch, self._runner.run(stage, [inputs[draft] for draft in batch]), strict=True
                ):
                    if self._add(draft, output, depth):
                        following[draft] = _next_input(inputs[draft], output, draft)
            inputs = following

    def close(self) -> None:
        self._runner.close()

    def _context(self, draft: DraftState, drafts: list[DraftState]) -> _Context:
        if draft not in self._contexts:
            taken = {self._contexts[other].slot for other in drafts if other in self._contexts}
            slot = min(set(range(self._slots)) - taken)
            self._contexts[draft] = _Context(slot, _RECENT_ROWS if self._runner.is_recurrent else 1)
        return self._contexts[draft]

    def _can_start(self, draft: DraftState) -> bool:
        generation, context = draft.generation, self._contexts.get(draft)
        is_ready = context and context.is_ready(generation.state.tokens) and not generation.lookahead.draft
        return bool(is_ready) and draft.is_worthwhile(self._typical, self._cost)

    def _add(self, draft: DraftState, output: HeadOutput, depth: int) -> bool:
        """Add the head's token to the draft if that pays, and return whether to ask for another."""
        lookahead = draft.generation.lookahead
        params = lookahead.next_sampling_params
        if (choice := _choose(output, params)) is None:
            return False
        level = min(int(np.exp(output.logprobs[choice]) * _CONFIDENCE_LEVELS), _CONFIDENCE_LEVELS - 1)
        rate = self._rates[params.temperature > 0][level]
        self._typical.record(rate.probability)
        proposal = DraftToken(len(lookahead.tokens), int(output.tokens[choice]), rate)
        (draft.add if draft.is_worthwhile(rate) else draft.track)(proposal)
        return len(lookahead.draft) == depth + 1 and draft.is_worthwhile(self._typical, self._cost)


def _rates_by_confidence() -> list[AcceptanceRate]:
    return [AcceptanceRate((level + 0.5) / _CONFIDENCE_LEVELS) for level in range(_CONFIDENCE_LEVELS)]


def _choose(output: HeadOutput, params: TokenSamplingParams) -> int | None:
    """The index of an allowed candidate. With the model's own noise, the two often agree."""
    scores = output.logprobs
    if params.temperature > 0:
        scores = scores - params.temperature * np.log(exponential_noise(params.key, output.tokens))
    ranked: list[int] = (-scores).argsort(kind="stable").tolist()
    return next(
        (at for at in ranked if params.mask is None or allows(params.mask, int(output.tokens[at]))), None
    )


def _next_input(last: HeadInput, output: HeadOutput, draft: DraftState) -> HeadInput:
    if output.state is None:
        return last
    token = draft.generation.lookahead.tokens[-1]
    return HeadInput(last.slot, last.start + len(last.tokens), [token], output.state[None], is_own=True)


def _batches(inputs: dict[DraftState, HeadInput]) -> Iterator[list[DraftState]]:
    batch: list[DraftState] = []
    for draft, given in inputs.items():
        if sum(len(inputs[each].tokens) for each in batch) + len(given.tokens) > STEP_ROWS:
            yield batch
            batch = []
        batch.append(draft)
    if batch:
        yield batch
