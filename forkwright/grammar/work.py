"""A bound on the work that a constraint can ask of Python."""

import time
from collections.abc import Callable

import regex

_MATCHING_SECONDS = 0.1


class WorkBudgetExceeded(Exception):
    """Whoever set the bound turns this into the error that fits."""


class WorkBudget:
    """A budget in steps of a few microseconds, so that what fits does not depend on the machine."""

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._matching_seconds = _MATCHING_SECONDS

    def spend(self, steps: int = 1) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise WorkBudgetExceeded("it takes too many steps")

    def search(self, pattern: str, text: str) -> bool:
        return self._timed(regex.compile(pattern).search, pattern, text)

    def matches(self, pattern: str, text: str) -> bool:
        return self._timed(regex.compile(pattern).fullmatch, pattern, text)

    def _timed(self, match: Callable[..., object], pattern: str, text: str) -> bool:
        """Backtracking cannot be counted, so it is timed."""
        self.spend()
        start = time.thread_time()
        try:
            return match(text, timeout=max(self._matching_seconds, 1e-3)) is not None
        except TimeoutError:
            raise WorkBudgetExceeded(f"the pattern {pattern!r} backtracks too much") from None
        finally:
            # Matches that are each quick are already counted as steps.
            self._matching_seconds -= max(time.thread_time() - start - 1e-4, 0)


class BackgroundWorkBudget(WorkBudget):
    """Work beside the engine thread, which would otherwise wait 5 ms each time it wants the GIL back."""

    def spend(self, steps: int = 1) -> None:
        if self._steps % 256 < steps:
            time.sleep(0)
        super().spend(steps)
