"""Runs users' tools and approval callbacks, plain or async, off the agent's thread."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any

from forkwright.programs.isolation import is_interruption
from forkwright.programs.session.threads import promise, running_loop, spawn


class Callbacks:
    """Runs coroutines on the program's event loop, since they may use connections that it opened.

    If the program blocks that loop while waiting for the agent, each later coroutine gets its own loop.
    """

    def __init__(self) -> None:
        self._loop = running_loop()
        self._blocked = promise()
        if self._loop is None:
            self._blocked.set_result(None)

    def notify_blocking(self) -> None:
        """Stop using the program's event loop if the calling thread is about to block it, or it is closed."""
        if (
            not self._blocked.done()
            and self._loop
            and (running_loop() is self._loop or self._loop.is_closed())
        ):
            self._blocked.set_result(None)

    def start(self, work: Callable[[], Any], timeout: float | None) -> Future[Any]:
        """Run `work` in a thread. At the timeout a coroutine is cancelled; a plain function keeps running."""

        def finish() -> Any:
            outcome = work()
            return self._schedule(outcome, timeout).result() if inspect.isawaitable(outcome) else outcome

        return spawn(finish)

    def _schedule(self, awaitable: Awaitable[Any], timeout: float | None) -> Future[Any]:
        call = _AsyncCall(awaitable, timeout)
        self._blocked.add_done_callback(lambda _: call.start_on_own_loop())
        if self._loop:
            try:
                self._loop.call_soon_threadsafe(call.start_on_running_loop)
            except RuntimeError:  # The loop is closed.
                call.start_on_own_loop()
        return call.future


class _AsyncCall:
    """An awaitable that runs once, on whichever loop starts it first."""

    def __init__(self, awaitable: Awaitable[Any], timeout: float | None) -> None:
        self.future = promise()
        self._awaitable = awaitable
        self._timeout = timeout
        self._claim = threading.Lock()
        self._context = contextvars.copy_context()

    def start_on_running_loop(self) -> None:
        if self._claim.acquire(blocking=False):
            self._task = asyncio.create_task(self._run(), context=self._context)
            # A loop that is closing may cancel the task before it starts.
            self._task.add_done_callback(lambda _: None if self.future.done() else self._start_thread())

    def start_on_own_loop(self) -> None:
        if self._claim.acquire(blocking=False):
            self._start_thread()

    def _start_thread(self) -> None:
        self._context.run(spawn, lambda: asyncio.run(self._run()))

    async def _run(self) -> None:
        try:
            # `wait_for` would start another task, in which `SystemExit` stops the whole event loop.
            async with asyncio.timeout(self._timeout):
                self.future.set_result(await self._awaitable)
        except BaseException as error:
            self.future.set_exception(error)
            if is_interruption(error):
                raise
