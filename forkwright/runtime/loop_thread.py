"""An event loop on a thread of its own, which other threads reach through one queue."""

import asyncio
import logging
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from forkwright.protocol.errors import CancelledError, EngineError, Error, Failure

T = TypeVar("T")

logger = logging.getLogger("forkwright")


class LoopThread:
    """Runs `serve` until it is stopped or fails, and then `shut_down` with the reason.

    Its methods may be called from any thread.
    """

    def __init__(
        self,
        name: str,
        serve: Callable[[], Coroutine[Any, Any, None]],
        shut_down: Callable[[Error], Awaitable[None]],
    ) -> None:
        self._shut_down = shut_down
        self._process = os.getpid()
        self._inbox: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._wakeup_pending = False
        self._lock = threading.Lock()
        self._stop_reason: Error | None = None
        self._loop = asyncio.new_event_loop()
        self._serving = self._loop.create_task(self._stop_on_failure(serve))
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def post(self, work: Callable[..., object], *arguments: object) -> None:
        """Queue a call. One wake-up serves a whole burst of them. After the shutdown, it is dropped."""
        self.check_process()
        self._inbox.put(partial(work, *arguments))
        if not self._wakeup_pending:
            self._wakeup_pending = True
            with suppress(RuntimeError):  # The loop is closed.
                self._loop.call_soon_threadsafe(self._drain)

    def post_unless_stopped(self, work: Callable[..., object], *arguments: object) -> None:
        """Queue a call that is sure to run before `shut_down`, or else raise the reason for stopping."""
        self.check_process()  # Before the lock, which another thread may have held at the fork.
        with self._lock:
            self.raise_if_stopped()
            self.post(work, *arguments)

    def raise_if_stopped(self) -> None:
        if self._stop_reason:
            raise Failure.of(self._stop_reason).error()  # A copy, so that callers do not share a traceback.

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def stop(self, reason: Error) -> None:
        """Begin the shutdown, without waiting for it. The first reason given is the one that is reported."""
        with self._lock:
            self._stop_reason = self._stop_reason or reason
        self.post(self._serving.cancel)

    def close(self) -> None:
        if os.getpid() != self._process:
            return  # The thread and all that it holds are the parent's.
        self.stop(CancelledError("The runtime is closed"))
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def check_process(self) -> None:
        if os.getpid() != self._process:
            raise EngineError(
                "A runtime cannot be used in a forked process, which does not inherit its threads. "
                "Create one in each process, or serve the model and use fw.connect"
            )

    def _drain(self) -> None:
        self._wakeup_pending = False
        for _ in range(self._inbox.qsize()):
            try:
                self._inbox.get()()
            except BaseException:  # The calls behind it must still run.
                logger.exception("A call failed on the thread %s", self._thread.name)

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        await asyncio.wait([self._serving])
        self.stop(CancelledError("The runtime is closed"))
        self._drain()
        assert self._stop_reason
        await self._shut_down(self._stop_reason)

    async def _stop_on_failure(self, serve: Callable[[], Coroutine[Any, Any, None]]) -> None:
        try:
            await serve()
        except BaseException as error:  # `SystemExit` would otherwise stop the loop before the shutdown.
            if not self._stop_reason:
                logger.exception("The thread %s failed", self._thread.name)
                self.stop(EngineError(f"The engine has stopped: {error!r}"))
