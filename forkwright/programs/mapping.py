"""Running a program over many inputs, with a bounded number in hand."""

import threading
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar, cast

from forkwright.programs.execution import Execution
from forkwright.programs.program import Call
from forkwright.programs.results import Result
from forkwright.programs.settings import Settings
from forkwright.protocol.backend import Backend
from forkwright.protocol.errors import CancelledError, Error
from forkwright.protocol.events import Usage

T = TypeVar("T")

READ_AHEAD = 2
"""Times the concurrency. Results leave in order, so one slow item would otherwise idle the other workers."""


class Mapping(Generic[T]):
    def __init__(self, backend: Backend, settings: Settings, concurrency: int) -> None:
        self._backend = backend
        self._settings = settings
        self._concurrency = concurrency
        self._running: set[Execution[T]] = set()
        self._lock = threading.Lock()
        self._is_cancelled = False

    def results(self, calls: Iterable[Call[T]], start: int) -> Generator[Result[T], None, None]:
        workers = ThreadPoolExecutor(self._concurrency, "forkwright-map")
        pending: deque[Future[Result[T]]] = deque()
        try:
            for index, call in enumerate(calls, start):
                pending.append(workers.submit(self._attempt, index, call))
                while pending and (pending[0].done() or len(pending) >= READ_AHEAD * self._concurrency):
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            self.cancel()
            workers.shutdown(cancel_futures=True)

    def cancel(self) -> None:
        with self._lock:
            self._is_cancelled = True
            for execution in self._running:
                execution.cancel()

    def _attempt(self, index: int, call: Call[T]) -> Result[T]:
        try:
            execution = self._start(index, call)
        except Error as error:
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
