"""The progress bar."""

import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from forkwright.protocol.events import Usage

_LOG_SECONDS = 30


class Meter:
    """Where there is no terminal, as in a log file, it writes a line now and then."""

    def __init__(self, done: int, total: int) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), "left, {task.description}")
        self._bar = Progress(
            *columns,
            console=self._console,
            transient=True,
            speed_estimate_period=300,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("starting", total=total, completed=done)
        self._usage = Usage()
        self._rows = 0
        self._began = self._logged = time.monotonic()

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._bar.stop()

    @property
    def summary(self) -> str:
        rate = self._rows / max(time.monotonic() - self._began, 1e-9)
        hits = self._usage.cached_tokens / max(self._usage.prompt_tokens, 1)
        return f"{rate:.3g} rows/s, {hits:.0%} of prompt tokens cached"

    def count(self, usage: Usage) -> None:
        self._rows += 1
        self._usage += usage
        self._bar.update(self._task, advance=1, description=self.summary)
        if not self._console.is_terminal and time.monotonic() - self._logged > _LOG_SECONDS:
            self._logged, task = time.monotonic(), self._bar.tasks[0]
            self._console.print(
                f"{task.completed}/{task.total}, {task.time_remaining or 0:.0f} s left, {self.summary}"
            )
