"""The pool of recurrent states, and how a kernel finds the states that a step's chunks read and write."""

from typing import NamedTuple

import numpy as np

from forkwright.kernels.cpu.memory import Grid, Pointer, reserve_pages


class RowSpan(NamedTuple):
    """One chunk's rows, from `first` up to `end`, and the page of its state before them."""

    first: int
    end: int
    state: int


class LayerStates(NamedTuple):
    """A view of one layer in every page.

    A work item of a recurrent kernel is one part of the state, for one chunk. The chunk varies fastest, so
    every thread's range has the same mix of long and short chunks.
    """

    pool: Grid
    spans: Pointer
    span_count: Pointer
    saves: Pointer
    """For each row, the page for the state after it, or `NO_STATE`."""


class CpuStatePool:
    def __init__(self) -> None:
        self.page_bytes = 0
        self.memory = reserve_pages(0, 0)

    def add_layer(self, floats: int) -> int:
        """Reserve a state in every page, and return its offset in floats."""
        offset = self.page_bytes // 4
        self.page_bytes += 4 * floats
        return offset

    def allocate(self, page_count: int) -> None:
        self.memory = reserve_pages(page_count, self.page_bytes)

    def layer(self, offset: int) -> Grid:
        return Grid(Pointer(self.memory.reshape(-1).view(np.float32)[offset:]), self.page_bytes // 4)
