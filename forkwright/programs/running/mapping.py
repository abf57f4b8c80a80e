"""Running a program over many inputs, with bounded concurrency."""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import aclosing
from functools import partial
from itertools import count
from typing import Generic, TypeVar, cast

from forkwright.programs.results import Result
from forkwright.programs.running.execution import Execution
from forkwright.programs.session.process import OwnerProcess
from forkwright.programs.session.settings import RunSettings
from forkwright.programs.session.threads import promise, spawn
from forkwright.programs.state import Call
from forkwright.protocol.backend import Backend
from forkwright.protocol.errors import CancelledError
from forkwright.protocol.events import Usage

T = TypeVar("T")
Calls = Iterable[Call[T]] | AsyncIterable[Call[T]]

READ_AHEAD = 2
"""Items in flight or buffered, as a multiple of the concurrency.

Results are yielded in order, so without a buffer one slow item would idle the other workers.
"""


class MapRunner(Generic[T]):
    def __init__(self, backend: Backend, settings: RunSettings, concurrency: int) -> None:
        self._backend = backend
        self._settings = settings
        self._concurrency = concurrency
        self._running: set[Execution[T]] = set()
        self._lock = threading.Lock()
        self._is_cancelled = False

    def results(self, calls: Iterable[Call[T]], start: int) -> Generator[Result[T], None, None]:
        process = OwnerProcess("A map")
        pending: deque[Future[Result[T]]] = deque()
        try:
            for running in self._launched(calls, start):
                pending.append(running)
                while pending and (pending[0].done() or len(pending) >= READ_AHEAD * self._concurrency):
                    yield _pop_when_done(pending)
                    process.check()
            while pending:
                yield _pop_when_done(pending)
                process.check()
        finally:
            if process.is_current:
                self._cancel()
                wait(pending)

    async def aresults(self, calls: Calls[T]) -> AsyncGenerator[Result[T], None]:
        process = OwnerProcess("A map")
        pending: deque[asyncio.Future[Result[T]]] = deque()
        try:
            async with aclosing(self._alaunched(calls)) as launched:
                async for running in launched:
                    pending.append(running)
                    while pending and (pending[0].done() or len(pending) >= READ_AHEAD * self._concurrency):
                        yield await pending.popleft()
                        process.check()
            while pending:
                yield await pending.popleft()
                process.check()
        finally:
            if process.is_current:
                for running in pending:
                    running.cancel()
                await asyncio.gather(*pending, return_exceptions=True)

    def _launched(self, calls: Iterable[Call[T]], start: int) -> Iterator[Future[Result[T]]]:
        """Start the calls. If iterating `calls` raises, the error is queued after the earlier results."""
        slots = threading.Semaphore(self._concurrency)
        try:
            for index, call in enumerate(calls, start):
                slots.acquire()
                running = spawn(partial(self._attempt, index, call))
                running.add_done_callback(lambda _: slots.release())
                yield running
        except Exception as error:
            (failed := promise()).set_exception(error)
            yield failed

    async def _alaunched(self, calls: Calls[T]) -> AsyncGenerator[asyncio.Future[Result[T]], None]:
        slots, indices = asyncio.Semaphore(self._concurrency), count()
        try:
            async for call in calls if isinstance(calls, AsyncIterable) else _as_async(calls):
                await slots.acquire()
                running = asyncio.create_task(self._aattempt(next(indices), call))
                running.add_done_callback(lambda _: slots.release())
                yield running
        except Exception as error:
            (failed := asyncio.get_running_loop().create_future()).set_exception(error)
            yield failed

    def _cancel(self) -> None:
        with self._lock:
            self._is_cancelled = True
            for execution in self._running:
                execution.cancel()

    async def _aattempt(self, index: int, call: Call[T]) -> Result[T]:
        try:
            execution = Execution(self._backend, call, self._settings.at(index))
        except Exception as error:
            return Result(value=cast(T, None), usage=Usage(), error=error)
        return await execution.aattempt()

    def _attempt(self, index: int, call: Call[T]) -> Result[T]:
        try:
            execution = self._start(index, call)
        except Exception as error:
            return Result(value=cast(T, None), usage=Usage(), error=error)
        try:
            return execution.attempt()
        finally:
            with self._lock:
                self._running.remove(execution)

    def _start(self, index: int, call: Call[T]) -> Execution[T]:
        with self._lock:
            if self._is_cancelled:
                raise CancelledError("The program was cancelled")
            execution = Execution(self._backend, call, self._settings.at(index))
            self._running.add(execution)
        return execution


def _pop_when_done(pending: deque[Future[T]]) -> T:
    """Pop the first future once it is done. After Ctrl-C it is still queued, so cleanup waits for it."""
    wait([pending[0]])
    return pending.popleft().result()


async def _as_async(items: Iterable[T]) -> AsyncGenerator[T, None]:
    for item in items:
        yield item
