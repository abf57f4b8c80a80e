"""Limits the CPU work that analysing a schema or checking a value may take."""

import time
from collections.abc import Callable

from forkwright.grammar.patterns import compile_pattern

_MATCHING_SECONDS = 0.1


class WorkBudgetExceeded(Exception):
    """A budget ran out. The code that set the budget converts this into a user-facing error."""


class WorkBudget:
    """A budget counted in steps of a few microseconds each, so the limit is the same on any machine."""

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._matching_seconds = _MATCHING_SECONDS

    def spend(self, steps: int = 1) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise WorkBudgetExceeded("it takes too many steps")

    def search(self, pattern: str, text: str) -> bool:
        return self._timed(compile_pattern(pattern).search, pattern, text)

    def matches(self, pattern: str, text: str) -> bool:
        return self._timed(compile_pattern(pattern).fullmatch, pattern, text)

    def _timed(self, match: Callable[..., object], pattern: str, text: str) -> bool:
        """Run a regex match under a timeout, since its backtracking cannot be counted in steps."""
        self.spend()
        start = time.thread_time()
        try:
            return match(text, timeout=max(self._matching_seconds, 1e-3)) is not None
        except TimeoutError:
            raise WorkBudgetExceeded(f"the pattern {pattern!r} backtracks too much") from None
        finally:
            # The first 0.1 ms of a match is not timed, since the match was already counted as a step.
            self._matching_seconds -= max(time.thread_time() - start - 1e-4, 0)


class BackgroundWorkBudget(WorkBudget):
    """A budget for work off the engine thread, which releases the GIL at intervals.

    Otherwise the engine thread would wait 5 ms, Python's switch interval, each time it needs the GIL.
    """

    def spend(self, steps: int = 1) -> None:
        if self._steps % 256 < steps:
            time.sleep(0)
        super().spend(steps)
