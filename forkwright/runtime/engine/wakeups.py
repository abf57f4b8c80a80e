"""Tracks the tasks that have been woken but have not run yet.

A step blocks the event loop. If the engine stepped at once, each link in a chain of wake-ups (a call ends,
its branch forks, the forks queue their calls) would wait for a whole step. So it lets these tasks run first.
"""

import asyncio
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class RunnableTasks:
    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def __bool__(self) -> bool:
        self._tasks = {task for task in self._tasks if not task.done()}
        return bool(self._tasks)

    def add(self, task: asyncio.Task[Any]) -> None:
        """The task counts until it ends, or until it calls `remove_current`."""
        self._tasks.add(task)

    def remove_current(self) -> None:
        """For a task that has just resumed. Any task that it wakes is added before it next waits."""
        self._tasks.discard(_current_task())


class Completion(Generic[T]):
    """A value that is set once. Setting it marks the tasks that wait for it as runnable."""

    def __init__(self, runnable: RunnableTasks) -> None:
        self._runnable = runnable
        self._waiters: set[asyncio.Task[Any]] = set()
        self._is_set = asyncio.Event()
        self._value: T

    def set(self, value: T) -> None:
        """Later values are ignored."""
        if not self._is_set.is_set():
            self._value = value
            self._is_set.set()
            for task in self._waiters:
                self._runnable.add(task)

    async def wait(self) -> T:
        self._waiters.add(task := _current_task())
        try:
            await self._is_set.wait()
        finally:
            self._waiters.discard(task)
            self._runnable.remove_current()
        return self._value


def _current_task() -> asyncio.Task[Any]:
    task = asyncio.current_task()
    assert task
    return task
