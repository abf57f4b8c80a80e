"""The engine loop: schedule, run, commit."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

from forkwright.protocol.errors import Error
from forkwright.protocol.events import Stats
from forkwright.protocol.step import Chunk, LogitsRequest, PagedRunner, SamplerOutput
from forkwright.radix import Namespace
from forkwright.runtime.engine.job import Job
from forkwright.runtime.engine.scheduler import Batch, Scheduler
from forkwright.runtime.engine.sequence import Sequence
from forkwright.runtime.engine.wakeups import Completion, RunnableTasks

logger = logging.getLogger("forkwright")

MAX_TURNS_BETWEEN_STEPS = 64
"""Of the event loop. Without a bound, an endless stream of operations could starve the running sequences."""

Speculate = Callable[[Collection[Job]], None]
"""Called before each step. It may give the jobs' sequences draft tokens."""


@dataclass
class _JobGroup:
    """Jobs that one caller waits for. The first failure ends the wait."""

    unfinished: int
    outcome: Completion[BaseException | None]


class Engine:
    """Runs jobs in shared steps. It lives on one event loop, whose thread owns all mutable state.

    Any failure ends only the jobs that it concerns, even a `BaseException` such as a Rust library's panic.
    """

    def __init__(
        self, runner: PagedRunner, step_tokens: int, speculate: Speculate | None = None, image_span: int = 0
    ) -> None:
        self.runner = runner
        self.scheduler = Scheduler(runner.cache_layout, step_tokens, image_span)
        self.runnable = RunnableTasks()
        self.steps = 0
        self.on_computed: Callable[[Sequence, Chunk, bool], None] | None = None
        """Hears of each chunk that a step has committed, and whether its job has finished."""
        self._speculate = speculate
        self._page_copies = 0
        self._jobs: dict[Sequence, tuple[Job, _JobGroup]] = {}
        self._has_new_jobs = asyncio.Event()

    async def complete(self, *jobs: Job) -> None:
        """Run jobs to their ends. Their pages stay parked until the caller releases their sequences."""
        try:
            group = self._submit(jobs)
            if group.unfinished and (error := await group.outcome.wait()):
                raise error
        except BaseException:
            for job in jobs:
                self.release(job.sequence)
            raise

    def run_briefly(self, jobs: Collection[Job], max_steps: int) -> None:
        """Step an engine that has no `serve` loop. What the jobs computed stays cached for the next call."""
        self._submit(jobs)
        for _ in range(max_steps):
            if self._jobs:
                self.step()
        for job in jobs:
            self.release(job.sequence)

    def release(self, sequence: Sequence) -> None:
        self._jobs.pop(sequence, None)
        self.scheduler.release(sequence)

    def evict(self, namespace: Namespace) -> None:
        """Free the cached pages of a namespace that no sequence uses any longer."""
        self.scheduler.cache.forget(namespace)

    def stats(self) -> Stats:
        cache = self.scheduler.cache
        return Stats(
            pages_total=cache.pool.total,
            pages_in_use=cache.pool.in_use,
            pages_cached=cache.pool.cached,
            page_copies=self._page_copies,
            preemptions=self.scheduler.preemptions,
            steps=self.steps,
            running=len(self.scheduler.running),
            waiting=len(self.scheduler.waiting),
            cache_bytes=cache.bytes_held,
        )

    async def serve(self) -> None:
        while True:
            if not self._jobs:
                self._has_new_jobs.clear()
                await self._has_new_jobs.wait()
            await self._let_runnable_tasks_run()
            if self._jobs:
                self.step()

    def step(self) -> None:
        self._add_drafts()
        batch, started = self.scheduler.schedule(), time.perf_counter()
        try:
            outputs = self._run(batch)
        except BaseException as error:
            for sequence in batch.chunks.keys() & self._jobs.keys():
                self._fail(sequence, error)
            return
        self.steps += 1
        for sequence, chunk in batch.chunks.items():
            sequence.first_step_at = sequence.first_step_at or started
            if outputs[sequence] and not sequence.first_logits_at:
                sequence.first_logits_at = time.perf_counter()
            if sequence in self._jobs:
                self._commit(sequence, chunk, outputs[sequence])
        self._report_computed(batch)

    async def _let_runnable_tasks_run(self) -> None:
        for _ in range(MAX_TURNS_BETWEEN_STEPS):
            await asyncio.sleep(0)
            if not self.runnable:
                return

    def _add_drafts(self) -> None:
        try:
            if self._speculate:
                self._speculate([job for job, _ in self._jobs.values()])
        except Error:
            pass  # The job at fault meets the same error in the step, where it fails alone.
        except BaseException:
            logger.exception("Drafting failed, so the step runs without draft tokens")

    def _report_computed(self, batch: Batch) -> None:
        try:
            for sequence, chunk in batch.chunks.items():
                if self.on_computed and sequence.table:
                    self.on_computed(sequence, chunk, sequence not in self._jobs)
        except BaseException:
            logger.exception("A step's pages were not kept on disk")

    def _submit(self, jobs: Collection[Job]) -> _JobGroup:
        unfinished = [job for job in jobs if not job.finished]
        group = _JobGroup(len(unfinished), Completion(self.runnable))
        for job in unfinished:
            self.scheduler.add(job.sequence)
            self._jobs[job.sequence] = job, group
        self._has_new_jobs.set()
        return group

    def _run(self, batch: Batch) -> dict[Sequence, dict[int, SamplerOutput]]:
        wanted: list[tuple[Sequence, int]] = []
        plan = self.scheduler.cache.take_copies()
        plan.chunks += [
            each.images.attach(chunk) if each.images else chunk for each, chunk in batch.chunks.items()
        ]
        self._page_copies += len(plan.page_copies)
        first_row = 0
        for sequence, chunk in batch.chunks.items():
            for position in self._jobs[sequence][0].wanted(chunk.start, chunk.stop):
                wanted.append((sequence, position))
                plan.logit_rows.append(first_row + position - chunk.start)
            first_row += len(chunk.tokens)
        self.runner.forward(plan)
        requests = [self._logits_request(sequence, position) for sequence, position in wanted]
        outputs: dict[Sequence, dict[int, SamplerOutput]] = {sequence: {} for sequence in batch.chunks}
        for (sequence, position), output in zip(wanted, self.runner.sample(requests), strict=True):
            outputs[sequence][position] = output
        return outputs

    def _logits_request(self, sequence: Sequence, position: int) -> LogitsRequest:
        if sequence in self._jobs:
            try:
                return self._jobs[sequence][0].logits_request(position)
            except BaseException as error:
                self._fail(sequence, error)
        return LogitsRequest()

    def _commit(self, sequence: Sequence, chunk: Chunk, outputs: dict[int, SamplerOutput]) -> None:
        job, group = self._jobs[sequence]
        try:
            job.commit(outputs)
        except BaseException as error:
            self._fail(sequence, error)
            return
        self.scheduler.commit(sequence, chunk)
        if job.finished:
            self.scheduler.park(sequence)
            del self._jobs[sequence]
            group.unfinished -= 1
            if not group.unfinished:
                group.outcome.set(None)

    def _fail(self, sequence: Sequence, error: BaseException) -> None:
        if not isinstance(error, Error):
            logger.error("A request failed inside the engine", exc_info=error)
        _, group = self._jobs[sequence]
        self.release(sequence)
        group.outcome.set(error)
