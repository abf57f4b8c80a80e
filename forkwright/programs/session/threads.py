"""Lets plain and async code call each other.

Bodies spend their time waiting for one another, so a bounded pool could deadlock: each gets a thread.
"""

import asyncio
import contextvars
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


def promise() -> Future[Any]:
    """A future that a cancelled waiter cannot cancel for everyone else."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


def spawn(work: Callable[[], T]) -> Future[T]:
    future = promise()

    def settle() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=[settle], daemon=True).start()
    return future


async def in_thread(work: Callable[[], T]) -> T:
    return await asyncio.wrap_future(spawn(work))


def run_coroutine(coroutine: Coroutine[Any, Any, T]) -> T:
    """Works in a notebook too, where this thread's loop is already running."""
    if running_loop():
        return spawn(lambda: asyncio.run(coroutine)).result()
    # Not `asyncio.run`, which puts off Ctrl-C until the next `await`, however long a plain read blocks.
    with asyncio.Runner() as runner:
        return runner.get_loop().run_until_complete(coroutine)


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
