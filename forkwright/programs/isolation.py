"""Keeps an exception that is no `Exception` from ending more than the program that raised it.

In a task, `SystemExit` and `KeyboardInterrupt` stop the whole event loop, `asyncio.CancelledError` passes for
the caller's own cancellation, and `GeneratorExit` closes whatever awaits the task.
"""

import asyncio
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def isolated() -> Iterator[None]:
    """Wrap users' code, so that it raises only an `Exception` or an interruption."""
    try:
        yield
    except BaseException as error:
        if isinstance(error, Exception) or is_interruption(error):
            raise
        raise RuntimeError(f"The program's code raised {error!r}") from error


def is_interruption(error: BaseException) -> bool:
    """Whether the error comes from outside the running code: its task is cancelled, or it may be Ctrl-C."""
    if isinstance(error, KeyboardInterrupt):
        # `asyncio.run` and the server replace this handler, and cancel tasks instead.
        is_raised_by_signal = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        return is_raised_by_signal and threading.current_thread() is threading.main_thread()
    return isinstance(error, asyncio.CancelledError) and _is_cancelling()


def _is_cancelling() -> bool:
    with suppress(RuntimeError):  # This thread has no event loop.
        task = asyncio.current_task()
        return bool(task and task.cancelling())
    return False
