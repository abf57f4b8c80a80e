"""The engine loop: schedule, run, commit.

On a GPU, step n + 1 is launched before the outputs of step n are read, and takes its tokens from them on the
device. The host then commits step n and builds the next masks while the device works. If a job turns out not
to go on with its sampled token, because it has ended or a grammar has rolled it back, that row is discarded.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Protocol

from forkwright.protocol.errors import DeviceLostError, Error
from forkwright.protocol.events import Stats
from forkwright.protocol.step import Chunk, LogitsRequest, PagedRunner, SamplerOutput
from forkwright.radix import Namespace
from forkwright.runtime.engine.job import Job
from forkwright.runtime.engine.scheduler import Scheduler
from forkwright.runtime.engine.sequence import Sequence
from forkwright.runtime.engine.step import Step, StepEntry
from forkwright.runtime.engine.wakeups import Completion, RunnableTasks

logger = logging.getLogger("forkwright")

MAX_TURNS_BETWEEN_STEPS = 64
"""Of the event loop. Without a bound, an endless stream of operations could starve the running sequences."""

_NO_REQUEST = LogitsRequest()


class Drafter(Protocol):
    def pays_for(self, jobs: int) -> bool:
        """Whether drafts are worth making for this many jobs."""

    def prepare(self, jobs: Collection[Job], last_step: Step | None) -> None:
        """Give the jobs' sequences draft tokens. If `last_step` is given, the runner has run none since."""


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
        self, runner: PagedRunner, step_tokens: int, drafter: Drafter | None = None, image_span: int = 0
    ) -> None:
        self.runner = runner
        self._depth, self._feeds_tokens = runner.overlap
        stages = 1 if self._feeds_tokens else self._depth
        self.scheduler = Scheduler(runner.cache_layout, step_tokens, image_span, stages)
        self.runnable = RunnableTasks()
        self.steps = 0
        self.on_computed: Callable[[Sequence, Chunk, bool], None] | None = None
        """Hears of each chunk that a step has committed, and whether its job has finished."""
        self.on_device_lost: Callable[[Error], None] = lambda error: None
        self._drafter = drafter
        self._page_copies = 0
        self._jobs: dict[Sequence, tuple[Job, _JobGroup]] = {}
        self._has_new_jobs = asyncio.Event()
        self._in_flight: deque[Step] = deque()
        self._last_step: Step | None = None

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
                self._step_serially()
        for job in jobs:
            self.release(job.sequence)

    def release(self, sequence: Sequence) -> None:
        self._jobs.pop(sequence, None)
        for step in self._in_flight:
            step.entries.pop(sequence, None)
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

    @property
    def is_idle(self) -> bool:
        return not (self._jobs or self._in_flight)

    async def serve(self) -> None:
        while True:
            if self.is_idle:
                self._has_new_jobs.clear()
                await self._has_new_jobs.wait()
            await self._let_runnable_tasks_run()
            if not self.is_idle:
                self.step()

    def step(self) -> None:
        if not self._should_overlap():
            self._step_serially()
            return
        step = self._launch()
        if self._in_flight and (not step or len(self._in_flight) == self._depth):
            self._finish_oldest()
        if step:
            self._sample(step)
            self._commit_ahead(step)

    def _should_overlap(self) -> bool:
        """A draft needs the latest token. For a few sequences it gains more than overlap does."""
        if not self._feeds_tokens:
            return self._depth > 1
        is_drafting = self._drafter and self._drafter.pays_for(len(self._jobs))
        return not is_drafting and self.scheduler.has_spare_states

    def _step_serially(self) -> None:
        while self._in_flight:
            self._finish_oldest()
        if step := self._launch():
            self._sample(step)
            self._finish_oldest()
            self._last_step = step

    async def _let_runnable_tasks_run(self) -> None:
        for _ in range(MAX_TURNS_BETWEEN_STEPS):
            await asyncio.sleep(0)
            if not self.runnable:
                return

    def _add_drafts(self) -> None:
        try:
            if self._drafter:
                self._drafter.prepare([job for job, _ in self._jobs.values()], self._last_step)
        except Error:
            pass  # The job at fault meets the same error in the step, where it fails alone.
        except BaseException:
            logger.exception("Drafting failed, so the step runs without draft tokens")

    def _submit(self, jobs: Collection[Job]) -> _JobGroup:
        unfinished = [job for job in jobs if not job.finished]
        group = _JobGroup(len(unfinished), Completion(self.runnable))
        for job in unfinished:
            self.scheduler.add(job.sequence)
            self._jobs[job.sequence] = job, group
        self._has_new_jobs.set()
        return group

    def _launch(self) -> Step | None:
        """Schedule a step and start its forward pass, unless every sequence waits for one in flight."""
        self._add_drafts()
        self._last_step = None
        if not (chunks := self.scheduler.schedule().chunks):
            return None
        step, plan = Step(self.runner), self.scheduler.cache.take_copies()
        self._page_copies += len(plan.page_copies)
        self._in_flight.append(step)
        try:
            for sequence, chunk in chunks.items():
                sequence.is_in_flight = True
                sequence.first_step_at = sequence.first_step_at or step.started
                step.add(self._jobs[sequence][0], chunk, plan)
            self.runner.forward(plan)
        except BaseException as error:
            self._fail_all(chunks, error)
            self._in_flight.pop()
            return None
        self.steps += 1
        return step

    def _sample(self, step: Step) -> None:
        requests = [_NO_REQUEST] * step.output_count
        for sequence, entry in list(step.entries.items()):
            try:
                for index, position in enumerate(entry.positions, entry.first_output):
                    requests[index] = entry.job.logits_request(position)
            except BaseException as error:
                self._fail(sequence, error)
        try:
            step.outputs = self.runner.sample(requests)
        except BaseException as error:
            self._fail_all(step.entries, error)

    def _commit_ahead(self, step: Step) -> None:
        """Free the sequences that can join the next step without this one's outputs."""
        for sequence, entry in list(step.entries.items()):
            if not entry.positions:
                self._commit(step.entries.pop(sequence), {})
            elif self._feeds_tokens and entry.chunk.stop <= len(sequence.tokens) and entry.job.may_run_ahead:
                entry.is_ahead = True
                self.scheduler.commit_ahead(
                    sequence, entry.chunk, entry.first_output + len(entry.positions) - 1
                )

    def _finish_oldest(self) -> None:
        step = self._in_flight.popleft()
        try:
            outputs, now = list(step.outputs), time.perf_counter()
        except BaseException as error:
            self._fail_all(step.entries, error)
            return
        for sequence, entry in step.entries.items():
            if entry.positions and not sequence.first_logits_at:
                sequence.first_logits_at = now
            self._commit(entry, entry.own(outputs))

    def _commit(self, entry: StepEntry, outputs: dict[int, SamplerOutput]) -> None:
        job, sequence = entry.job, entry.job.sequence
        try:
            job.commit(outputs)
        except BaseException as error:
            self._fail(sequence, error)
            return
        if entry.is_ahead:
            self._confirm(job, outputs[entry.positions[-1]].token)
        else:
            self.scheduler.commit(sequence, entry.chunk)
        if job.finished:
            self._retire(sequence)
        if self.on_computed:
            self._report_computed(sequence, entry.chunk)

    def _confirm(self, job: Job, sampled: int) -> None:
        """Keep or discard the job's chunk in the next step, which was planned without its token."""
        entries = self._in_flight[0].entries if self._in_flight else {}
        if (following := entries.get(job.sequence)) is None:
            self.scheduler.confirm(job.sequence, [])
            return
        chunk = following.chunk
        if job.sequence.pending_output is not None:
            chunk.tokens = [sampled]
        if self.scheduler.confirm(job.sequence, chunk.tokens):
            following.positions = job.wanted(chunk.start, chunk.stop)
        else:
            del entries[job.sequence]

    def _retire(self, sequence: Sequence) -> None:
        self.scheduler.park(sequence)
        _, group = self._jobs.pop(sequence)
        group.unfinished -= 1
        if not group.unfinished:
            group.outcome.set(None)

    def _report_computed(self, sequence: Sequence, chunk: Chunk) -> None:
        try:
            if self.on_computed and sequence.table:
                self.on_computed(sequence, chunk, sequence not in self._jobs)
        except BaseException:
            logger.exception("A step's pages were not kept on disk")

    def _fail_all(self, sequences: Collection[Sequence], error: BaseException) -> None:
        for sequence in self._jobs.keys() & sequences:
            self._fail(sequence, error)
        if isinstance(error, DeviceLostError):
            self.on_device_lost(error)

    def _fail(self, sequence: Sequence, error: BaseException) -> None:
        if not isinstance(error, Error):
            logger.error("A request failed inside the engine", exc_info=error)
        _, group = self._jobs[sequence]
        self.release(sequence)
        group.outcome.set(error)
