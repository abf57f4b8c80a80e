"""Runs a session's slow work on the runtime's worker threads, so that the engine goes on stepping."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

from forkwright.runtime.engine.engine import Engine
from forkwright.runtime.engine.wakeups import Completion

T = TypeVar("T")

THREADS_PER_SESSION = 2
"""A wide fork would otherwise take every thread, and tokenize a long prompt on each at once."""

INLINE_SECONDS = 0.025
"""The CPU time that one session may spend on the engine's thread between two steps."""


class Work(Generic[T]):
    """A function that runs once. Any number of branches may wait for it, and one may leave without harm."""

    def __init__(self, function: Callable[[], T], done: Completion[None]) -> None:
        self.done = done
        self._function = function
        self._value: T
        self._error: BaseException | None = None

    def run(self) -> None:
        try:
            self._value = self._function()
        except BaseException as error:  # A panic in a Rust library is no `Exception`.
            self._error = error

    async def result(self) -> T:
        await self.done.wait()
        if self._error:
            raise self._error
        return self._value


class SessionWorkers:
    """One session's share of the worker threads. Its methods are for the engine's thread."""

    def __init__(self, engine: Engine, pool: Executor) -> None:
        self._engine = engine
        self._pool = pool
        self._queue: deque[Work[Any]] = deque()
        self._lock = threading.Lock()
        self._busy_threads = 0
        self._inline_step = engine.steps
        self._inline_seconds = 0.0

    def start(self, function: Callable[[], T], is_quick: bool = False) -> Work[T]:
        """Quick work runs at once on this thread, so that its call can join the very next step."""
        work = Work(function, Completion(self._engine.runnable))
        if is_quick and self._has_inline_time():
            self._run_inline(work)
        else:
            self._enqueue(work)
        return work

    def close(self) -> None:
        """Drop the work that has not started."""
        with self._lock:
            self._queue.clear()

    def _has_inline_time(self) -> bool:
        if self._inline_step != self._engine.steps:
            self._inline_step, self._inline_seconds = self._engine.steps, 0.0
        return self._inline_seconds < INLINE_SECONDS

    def _run_inline(self, work: Work[Any]) -> None:
        started = time.thread_time()
        work.run()
        work.done.set(None)
        self._inline_seconds += time.thread_time() - started

    def _enqueue(self, work: Work[Any]) -> None:
        with self._lock:
            self._queue.append(work)
            if self._busy_threads < THREADS_PER_SESSION:
                self._pool.submit(partial(self._run_queue, asyncio.get_running_loop()))
                self._busy_threads += 1  # Only now, since `submit` raises if no thread can start.

    def _run_queue(self, loop: asyncio.AbstractEventLoop) -> None:
        while work := self._next_or_retire():
            work.run()
            with suppress(RuntimeError):  # The runtime has closed.
                loop.call_soon_threadsafe(work.done.set, None)

    def _next_or_retire(self) -> Work[Any] | None:
        with self._lock:
            if self._queue:
                return self._queue.popleft()
            self._busy_threads -= 1
            return None
