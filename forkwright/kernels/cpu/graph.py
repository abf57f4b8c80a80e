"""A step as a table of kernel calls, recorded once and replayed in a single call without the GIL."""

from collections.abc import Callable
from typing import Any, NamedTuple

from forkwright.kernels.cpu.compiler import BoundKernel, Kernel
from forkwright.kernels.cpu.memory import Pointer, Records
from forkwright.kernels.cpu.thread_pool import PoolState, ThreadPool, share_out


class WorkSize(NamedTuple):
    """How many units a kernel has in a step: `rows[0] * per_row + fixed`, or none if there are no rows."""

    rows: Pointer
    per_row: int = 1
    fixed: int = 0
    grain: int = 1
    """Threads take units in multiples of this, or of the count of rows if that is less."""


class _Instruction(NamedTuple):
    kernel: int
    job: int
    work: WorkSize


class _GraphLaunch(NamedTuple):
    instructions: Pointer
    board: PoolState


class Recording:
    def __init__(self) -> None:
        self.calls: list[tuple[BoundKernel, WorkSize]] = []
        self.scratch_floats = 1
        self.pauses: list[tuple[int, Callable[[], None]]] = []
        """Python to run in the middle of a step, each after so many calls."""

    def add(self, kernel: Kernel, job: tuple[Any, ...], work: WorkSize, scratch_floats: int = 0) -> None:
        self.calls.append((BoundKernel(kernel, job), work))
        self.scratch_floats = max(self.scratch_floats, scratch_floats)


class KernelGraph:
    def __init__(self, recording: Recording, threads: int) -> None:
        self._calls, self._pauses = recording.calls, recording.pauses
        instructions = [_Instruction(task.address, task.job.address, work) for task, work in self._calls]
        table = Records(instructions[0], len(instructions))
        table.write(instructions)
        self._team = ThreadPool(threads, recording.scratch_floats)
        self._replay = BoundKernel(_replay, _GraphLaunch(Pointer(table), self._team.board))

    def run(self) -> None:
        first = 0
        for last, interlude in self._pauses:
            self._replay(first, last, self._team.scratch)
            interlude()
            first = last
        self._replay(first, len(self._calls), self._team.scratch)

    def close(self) -> None:
        self._team.close()


def _replay(job: Pointer, first: int, last: int, scratch: Pointer) -> None:
    instructions, board = job[0]
    for index in range(first, last):
        kernel, arguments, work = instructions[index]
        rows = work.rows[0]
        if rows:
            units = rows * work.per_row + work.fixed
            share_out(board, kernel, arguments, units, min(work.grain, rows), scratch)
