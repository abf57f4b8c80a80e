"""Runs users' tools and hooks, plain or async, away from the agent's own thread."""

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
    """Coroutines belong on the program's event loop, with the connections that it has opened.

    But a program may block that loop by waiting for the agent. From then on each gets a loop of its own.
    """

    def __init__(self) -> None:
        self._loop = running_loop()
        self._blocked = promise()
        self._tasks: set[asyncio.Task[None]] = set()
        if self._loop is None:
            self._blocked.set_result(None)

    def note_wait(self) -> None:
        """The calling thread is about to wait for the engine."""
        if (
            not self._blocked.done()
            and self._loop
            and (running_loop() is self._loop or self._loop.is_closed())
        ):
            self._blocked.set_result(None)

    def start(self, work: Callable[[], Any], timeout: float | None) -> Future[Any]:
        """A coroutine is cancelled at the timeout. A plain function cannot be, and is left to itself."""

        def finish() -> Any:
            outcome = work()
            return self._awaited(outcome, timeout).result() if inspect.isawaitable(outcome) else outcome

        return spawn(finish)

    def _awaited(self, awaitable: Awaitable[Any], timeout: float | None) -> Future[Any]:
        future, claim, context = promise(), threading.Lock(), contextvars.copy_context()

        async def settle() -> None:
            try:
                future.set_result(await asyncio.wait_for(awaitable, timeout))
            except BaseException as error:
                future.set_exception(error)

        def at_home() -> None:
            if claim.acquire(blocking=False):
                self._tasks.add(task := asyncio.create_task(settle(), context=context))
                task.add_done_callback(self._tasks.discard)

        def elsewhere(_: object) -> None:
            if claim.acquire(blocking=False):
                context.run(spawn, lambda: asyncio.run(settle()))

        self._blocked.add_done_callback(elsewhere)
        if self._loop:
            with suppress(RuntimeError):  # It is closed, which the next wait will note.
                self._loop.call_soon_threadsafe(at_home)
        return future
