"""Runs users' tools and approval callbacks, plain or async, off the agent's thread."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from forkwright.programs.session.threads import promise, running_loop, spawn


class Callbacks:
    """Runs coroutines on the program's event loop, since they may use connections that it opened.

    If the program blocks that loop while waiting for the agent, each later coroutine gets its own loop.
    """

    def __init__(self) -> None:
        self._loop = running_loop()
        self._blocked = promise()
        self._tasks: set[asyncio.Task[None]] = set()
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
        future, claim, context = promise(), threading.Lock(), contextvars.copy_context()

        async def run() -> None:
            try:
                future.set_result(await asyncio.wait_for(awaitable, timeout))
            except BaseException as error:
                future.set_exception(error)

        def on_program_loop() -> None:
            if claim.acquire(blocking=False):
                self._tasks.add(task := asyncio.create_task(run(), context=context))
                task.add_done_callback(self._tasks.discard)

        def on_own_loop(_: object) -> None:
            if claim.acquire(blocking=False):
                context.run(spawn, lambda: asyncio.run(run()))

        self._blocked.add_done_callback(on_own_loop)
        if self._loop:
            with suppress(RuntimeError):  # The loop is closed; `notify_blocking` handles that.
                self._loop.call_soon_threadsafe(on_program_loop)
        return future
