"""Gives each running generation its guesses, before a step is scheduled."""

from collections.abc import Collection

from forkwright.runtime.decoding.generation import Generation
from forkwright.runtime.engine.job import Job
from forkwright.runtime.speculation.cost_model import CostModel
from forkwright.runtime.speculation.draft import Draft
from forkwright.runtime.speculation.draft_model import DraftModel

_HOPELESS = 0.85
"""Where a guess would have to be this sure, the step is bound by arithmetic and none is looked for."""


class Speculator:
    def __init__(self, step_overhead: float, model: DraftModel | None) -> None:
        self._step_overhead = step_overhead
        self._model = model
        self._drafts: dict[Job, Draft] = {}

    def prepare(self, jobs: Collection[Job]) -> None:
        market = CostModel(self._step_overhead, len(jobs))
        if market.break_even() > _HOPELESS:
            self._drafts.clear()
            return
        self._drafts = {
            job: self._drafts.get(job) or Draft(job) for job in jobs if isinstance(job, Generation)
        }
        drafts = [draft for draft in self._drafts.values() if draft.generation.is_about_to_draw]
        for draft in drafts:
            draft.begin(market)
            draft.look_up(may_watch=self._model is None)
        if self._model:
            self._model.extend(drafts)

    def close(self) -> None:
        if self._model:
            self._model.close()
