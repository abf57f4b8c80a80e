"""Helpers that let plain and async code call each other.

Program bodies block waiting for one another, so a bounded pool could deadlock: each gets its own thread.
"""

import asyncio
import contextvars
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


def promise() -> Future[Any]:
    """Make a future that cannot be cancelled, so that one waiter's cancellation does not affect others."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


def spawn(work: Callable[[], T]) -> Future[T]:
    """Run `work` on a new daemon thread, with the caller's context variables."""
    future = promise()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=[run], daemon=True).start()
    return future


async def in_thread(work: Callable[[], T]) -> T:
    await wait_done(future := spawn(work))
    return future.result()


async def wait_done(future: Future[Any]) -> None:
    """Wait for a future without blocking the event loop. A failure is left for a later read to raise.

    The failure stays out of asyncio's futures, which never finish if it is a `StopIteration`, and which take
    a `CancelledError` for their own cancellation.
    """
    done = promise()
    future.add_done_callback(lambda _: done.set_result(None))
    await asyncio.wrap_future(done)


def run_coroutine(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine to completion, even where this thread's loop is already running, as in a notebook."""
    if running_loop():
        return spawn(lambda: asyncio.run(coroutine)).result()
    # Not `asyncio.run`, which delays Ctrl-C until the next `await`, however long a plain read blocks.
    with asyncio.Runner() as runner:
        return runner.get_loop().run_until_complete(coroutine)


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
