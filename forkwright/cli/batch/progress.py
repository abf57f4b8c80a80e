"""The progress bar."""

import time
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress

from forkwright.protocol.events import Usage

_LOG_SECONDS = 30


class ProgressBar:
    """Shows rows done, time left and the cache hit rate. Without a terminal, it logs a line periodically."""

    def __init__(self, done: int, total: int) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        columns = (BarColumn(), MofNCompleteColumn(), "{task.description}")
        self._bar = Progress(
            *columns,
            console=self._console,
            transient=True,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("starting", total=total, completed=done)
        self._usage = Usage()
        self._rows = 0
        self._done, self._total = done, total
        self._started_at = self._logged_at = time.monotonic()

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._bar.stop()

    @property
    def summary(self) -> str:
        hits = self._usage.cached_tokens / max(self._usage.prompt_tokens, 1)
        return f"{self._rate:.{0 if self._rate >= 100 else 2}f} rows/s, {hits:.0%} of prompt cached"

    def advance(self, usage: Usage) -> None:
        self._rows += 1
        self._done += 1
        self._usage += usage
        # Uses the whole run's rate: rows finish in bursts, so a moving average would be misleading.
        left = timedelta(seconds=round((self._total - self._done) / self._rate))
        status = f"{left} left, {self.summary}"
        self._bar.update(self._task, advance=1, description=status)
        if not self._console.is_terminal and time.monotonic() - self._logged_at > _LOG_SECONDS:
            self._logged_at = time.monotonic()
            self._console.print(f"{self._done}/{self._total}, {status}")

    @property
    def _rate(self) -> float:
        return self._rows / max(time.monotonic() - self._started_at, 1e-9)
