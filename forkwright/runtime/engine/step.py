"""A step that has been launched, and whose outputs the jobs have not had yet."""

import time
from collections import abc
from dataclasses import dataclass, field

import msgspec

from forkwright.protocol.step import Chunk, PagedRunner, SamplerOutput, StepPlan
from forkwright.runtime.engine.job import Job
from forkwright.runtime.engine.sequence import Sequence


class StepEntry(msgspec.Struct, gc=False):
    """One job's part of a step."""

    job: Job
    chunk: Chunk
    first_row: int
    positions: list[int]
    """Those that have a logit row."""
    first_output: int
    is_ahead: bool = False
    """Whether the cache has taken the chunk already."""

    def own(self, outputs: list[SamplerOutput]) -> dict[int, SamplerOutput]:
        """Its part of the step's outputs, by position."""
        if len(self.positions) == 1:
            return {self.positions[0]: outputs[self.first_output]}
        return {at: outputs[index] for index, at in enumerate(self.positions, self.first_output)}


@dataclass
class Step:
    runner: PagedRunner
    entries: dict[Sequence, StepEntry] = field(default_factory=dict)
    """A job that ends, or whose chunk proves useless, is taken out while the step is in flight."""
    output_count: int = 0
    outputs: abc.Sequence[SamplerOutput] = ()
    started: float = field(default_factory=time.perf_counter)
    _row_count: int = 0

    def add(self, job: Job, chunk: Chunk, plan: StepPlan) -> None:
        """Add the chunk to the step and to its plan."""
        sequence, row, start, count = job.sequence, self._row_count, chunk.start, len(chunk.tokens)
        positions = job.wanted(start, start + count) if sequence.pending_output is None else [start]
        self.entries[sequence] = StepEntry(job, chunk, row, positions, self.output_count)
        plan.chunks.append(sequence.images.attach(chunk) if sequence.images else chunk)
        for position in positions:
            plan.logit_rows.append(row + position - start)
        self.output_count += len(positions)
        self._row_count += count
