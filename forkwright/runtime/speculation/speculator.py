"""Gives each running generation its draft tokens, before a step is scheduled."""

from collections.abc import Collection, Sequence

from forkwright.runtime.decoding.generation import Generation
from forkwright.runtime.engine.job import Job
from forkwright.runtime.engine.step import Step
from forkwright.runtime.speculation.cost_model import CostModel
from forkwright.runtime.speculation.draft import MAX_DRAFTING_JOBS, DraftState
from forkwright.runtime.speculation.proposer import Proposer


class Speculator:
    """Each proposer goes on from what those before it have drafted."""

    def __init__(self, step_overhead: float, proposers: Sequence[Proposer]) -> None:
        self.proposers = list(proposers)
        self._step_overhead = step_overhead
        self._drafts: dict[Job, DraftState] = {}

    def pays_for(self, jobs: int) -> bool:
        return jobs <= MAX_DRAFTING_JOBS

    def prepare(self, jobs: Collection[Job], last_step: Step | None) -> None:
        drafting = [job for job in jobs if isinstance(job, Generation)] if self.pays_for(len(jobs)) else []
        self._drafts = {job: self._drafts.get(job) or DraftState(job) for job in drafting}
        drafts = [draft for draft in self._drafts.values() if draft.generation.is_ready_to_draft]
        costs = CostModel(self._step_overhead, len(jobs))
        for draft in drafts:
            draft.begin(costs)
        for proposer in self.proposers:
            if last_step:
                proposer.observe(last_step, list(self._drafts.values()))
            proposer.extend(drafts)

    def close(self) -> None:
        for proposer in self.proposers:
            proposer.close()
