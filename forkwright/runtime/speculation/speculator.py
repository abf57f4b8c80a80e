"""Gives each running generation its draft tokens, before a step is scheduled."""

from collections.abc import Collection

from forkwright.runtime.decoding.generation import Generation
from forkwright.runtime.engine.job import Job
from forkwright.runtime.speculation.cost_model import CostModel
from forkwright.runtime.speculation.draft import DraftState
from forkwright.runtime.speculation.draft_model import DraftModel

_MAX_BREAK_EVEN = 0.85
"""If a draft needs a higher acceptance rate than this, the step is compute-bound and drafting is skipped."""


class Speculator:
    def __init__(self, step_overhead: float, model: DraftModel | None) -> None:
        self._step_overhead = step_overhead
        self._model = model
        self._drafts: dict[Job, DraftState] = {}

    def prepare(self, jobs: Collection[Job]) -> None:
        costs = CostModel(self._step_overhead, len(jobs))
        if costs.break_even() > _MAX_BREAK_EVEN:
            self._drafts.clear()
            return
        self._drafts = {
            job: self._drafts.get(job) or DraftState(job) for job in jobs if isinstance(job, Generation)
        }
        drafts = [draft for draft in self._drafts.values() if draft.generation.is_ready_to_draft]
        for draft in drafts:
            draft.begin(costs)
            draft.add_ngram_tokens(track_unused=self._model is None)
        if self._model:
            self._model.extend(drafts)

    def close(self) -> None:
        if self._model:
            self._model.close()
