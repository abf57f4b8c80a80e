"""Kernel graphs: a step's kernel calls, recorded once and replayed in one call without the GIL."""

from collections.abc import Callable
from typing import Any, NamedTuple

from forkwright.kernels.cpu.compiler import BoundKernel, Kernel
from forkwright.kernels.cpu.memory import Pointer, Records
from forkwright.kernels.cpu.thread_pool import PoolState, ThreadPool, parallel_for


class WorkSize(NamedTuple):
    """A kernel's work items in a step: `rows[0] * per_row + fixed`, or none if there are no rows."""

    rows: Pointer
    per_row: int = 1
    fixed: int = 0
    grain: int = 1
    """Threads claim work items in multiples of this, or of the row count if that is smaller."""


class _Instruction(NamedTuple):
    kernel: int
    job: int
    work: WorkSize


class _GraphLaunch(NamedTuple):
    instructions: Pointer
    state: PoolState


class Recording:
    """The kernel calls of one step, in order, from which a `KernelGraph` is built."""

    def __init__(self) -> None:
        self.calls: list[tuple[BoundKernel, WorkSize]] = []
        self.scratch_floats = 1
        self.callbacks: list[tuple[int, Callable[[], None]]] = []
        """Python callbacks to run during a step, each with the number of kernel calls that precede it."""

    def add(self, kernel: Kernel, job: tuple[Any, ...], work: WorkSize, scratch_floats: int = 0) -> None:
        self.calls.append((BoundKernel(kernel, job), work))
        self.scratch_floats = max(self.scratch_floats, scratch_floats)


class KernelGraph:
    """Replays a recording on its own thread pool. It is the CPU's counterpart of a CUDA graph."""

    def __init__(self, recording: Recording, threads: int) -> None:
        self._calls, self._callbacks = recording.calls, recording.callbacks
        instructions = [
            _Instruction(kernel.address, kernel.job.address, work) for kernel, work in self._calls
        ]
        table = Records(instructions[0], len(instructions))
        table.write(instructions)
        self._pool = ThreadPool(threads, recording.scratch_floats)
        self._replay = BoundKernel(_replay, _GraphLaunch(Pointer(table), self._pool.state))

    def run(self) -> None:
        first = 0
        for last, callback in self._callbacks:
            self._replay(first, last, self._pool.scratch)
            callback()
            first = last
        self._replay(first, len(self._calls), self._pool.scratch)

    def close(self) -> None:
        self._pool.close()


def _replay(job: Pointer, first: int, last: int, scratch: Pointer) -> None:
    instructions, state = job[0]
    for index in range(first, last):
        kernel, arguments, work = instructions[index]
        rows = work.rows[0]
        if rows:
            items = rows * work.per_row + work.fixed
            parallel_for(state, kernel, arguments, items, min(work.grain, rows), scratch)
