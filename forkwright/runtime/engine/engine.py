"""The engine loop: schedule, run, commit."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection
from typing import Protocol

from forkwright.protocol.errors import Error
from forkwright.protocol.events import Stats
from forkwright.protocol.step import Chunk, LogitsRequest, Runner, SamplerOutput, StepPlan
from forkwright.radix import RadixCache
from forkwright.runtime.engine.scheduler import Batch, Scheduler
from forkwright.runtime.engine.sequence import Sequence

logger = logging.getLogger("forkwright")

SETTLING_TURNS = 8
"""A step blocks the event loop, so each hop of a chain of wake-ups (finish, fork, queue) would otherwise
cost a whole step. After such news the loop gets this many turns first, which is more than the longest chain.
"""


class Job(Protocol):
    """The owner of a sequence: it asks about logits and decides what the next tokens are."""

    sequence: Sequence

    @property
    def finished(self) -> bool: ...

    def wanted(self, start: int, stop: int) -> list[int]:
        """The positions in this range whose logits the job needs."""

    def logits_request(self, position: int) -> LogitsRequest: ...

    def commit(self, answers: dict[int, SamplerOutput]) -> None:
        """Take the answers, by position, and bring the sequence's tokens and `wanted_from` up to date."""


class Engine:
    """Runs jobs in shared steps. It lives on one event loop, whose thread owns all mutable state."""

    def __init__(self, runner: Runner, step_tokens: int, host_page_count: int = 0) -> None:
        self.speculate: Callable[[Collection[Job]], None] = lambda jobs: None
        """May give the jobs' sequences drafts, before each step."""
        self.prefetch: Callable[[Sequence], Awaitable[None]] | None = None
        """May put a sequence's prefix in the cache, before it joins the queue."""
        self.scheduler = Scheduler(RadixCache(runner.page_count, host_page_count), step_tokens)
        self.steps = 0
        self.runner = runner
        self._page_copies = 0
        self._jobs: dict[Sequence, tuple[Job, asyncio.Future[None]]] = {}
        self._news = asyncio.Event()

    async def complete(self, *jobs: Job) -> None:
        """Run jobs to their ends. Their pages stay parked until the caller releases their sequences."""
        try:
            if self.prefetch and jobs and not jobs[0].finished:
                await self.prefetch(jobs[0].sequence)
            await asyncio.gather(*[self._submit(job) for job in jobs if not job.finished])
        except BaseException:
            for job in jobs:
                self.release(job.sequence)
            raise

    def run_briefly(self, jobs: Collection[Job], most_steps: int) -> None:
        """For an engine that nobody else serves. What the jobs computed stays cached for the next time."""
        outcomes = [self._submit(job) for job in jobs]
        for _ in range(most_steps):
            if self._jobs:
                self.step()
        for job, outcome in zip(jobs, outcomes, strict=True):
            self.release(job.sequence)
            if not outcome.cancel():
                outcome.exception()  # It is logged already.

    def release(self, sequence: Sequence) -> None:
        self._jobs.pop(sequence, None)
        self.scheduler.release(sequence)

    def wake(self) -> None:
        self._news.set()

    def stats(self) -> Stats:
        cache = self.scheduler.cache
        return Stats(
            pages_total=cache.pages_total,
            pages_in_use=cache.pages_in_use,
            pages_cached=cache.pages_cached,
            page_copies=self._page_copies,
            preemptions=self.scheduler.preemptions,
            steps=self.steps,
            running=len(self.scheduler.running),
            waiting=len(self.scheduler.waiting),
        )

    async def serve(self) -> None:
        while True:
            await (asyncio.sleep(0) if self._jobs else self._news.wait())
            if self._news.is_set():
                for _ in range(SETTLING_TURNS):
                    await asyncio.sleep(0)
                self._news.clear()
            if self._jobs:
                self.step()

    def step(self) -> None:
        self._speculate()
        batch, started = self.scheduler.schedule(), time.perf_counter()
        try:
            answers = self._run(batch)
        except Exception as error:
            for sequence in batch.chunks.keys() & self._jobs.keys():
                self._fail(sequence, error)
            return
        self.steps += 1
        self._page_copies += len(batch.page_copies)
        for sequence, chunk in batch.chunks.items():
            sequence.first_step_at = sequence.first_step_at or started
            if answers[sequence] and not sequence.first_logits_at:
                sequence.first_logits_at = time.perf_counter()
            if sequence in self._jobs:
                self._commit(sequence, chunk, answers[sequence])

    def _speculate(self) -> None:
        try:
            self.speculate([job for job, _ in self._jobs.values()])
        except Error:
            pass  # The job at fault meets its error again in the step, where it ends alone.
        except Exception:
            logger.exception("Guessing failed, and the step goes on without")

    def _submit(self, job: Job) -> asyncio.Future[None]:
        done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.scheduler.add(job.sequence)
        self._jobs[job.sequence] = job, done
        self.wake()
        return done

    def _run(self, batch: Batch) -> dict[Sequence, dict[int, SamplerOutput]]:
        wanted: list[tuple[Sequence, int]] = []
        plan = StepPlan(list(batch.chunks.values()), [], batch.page_copies)
        first_row = 0
        for sequence, chunk in batch.chunks.items():
            for position in self._jobs[sequence][0].wanted(chunk.start, chunk.start + len(chunk.tokens)):
                wanted.append((sequence, position))
                plan.logit_rows.append(first_row + position - chunk.start)
            first_row += len(chunk.tokens)
        plan.page_moves = self.scheduler.cache.take_moves()
        self.runner.forward(plan)
        questions = [self._question(sequence, position) for sequence, position in wanted]
        answers: dict[Sequence, dict[int, SamplerOutput]] = {sequence: {} for sequence in batch.chunks}
        for (sequence, position), answer in zip(wanted, self.runner.sample(questions), strict=True):
            answers[sequence][position] = answer
        return answers

    def _question(self, sequence: Sequence, position: int) -> LogitsRequest:
        if sequence in self._jobs:
            try:
                return self._jobs[sequence][0].logits_request(position)
            except Exception as error:
                self._fail(sequence, error)
        return LogitsRequest()

    def _commit(self, sequence: Sequence, chunk: Chunk, answers: dict[int, SamplerOutput]) -> None:
        job, done = self._jobs[sequence]
        try:
            job.commit(answers)
        except Exception as error:
            self._fail(sequence, error)
            return
        self.scheduler.commit(sequence, chunk)
        if job.finished:
            self.scheduler.park(sequence)
            del self._jobs[sequence]
            if not done.cancelled():
                done.set_result(None)
            self.wake()

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        if not isinstance(error, Error):
            logger.error("A request failed inside the engine", exc_info=error)
        _, done = self._jobs[sequence]
        self.release(sequence)
        if not done.cancelled():
            done.set_exception(error)
        self.wake()
