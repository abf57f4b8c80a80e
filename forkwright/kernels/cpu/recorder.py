"""Allocates activation buffers, and records the kernel calls that the back end's operations consist of."""

import weakref
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forkwright.kernels.cpu import matmul, rounding, rowwise
from forkwright.kernels.cpu.compiler import Kernel
from forkwright.kernels.cpu.emit import LANES
from forkwright.kernels.cpu.graph import Recording, WorkSize
from forkwright.kernels.cpu.inputs import StepList
from forkwright.kernels.cpu.layouts import BLOCK, PANEL
from forkwright.kernels.cpu.matmul import NO_ACTIVATION, PackedMatrix
from forkwright.kernels.cpu.memory import Arena, Grid, Pointer, round_up

_ROW_GRAIN = 8
"""Rows that a thread takes at a time. For fewer, dispatching costs more than a row-wise kernel does."""


@dataclass(frozen=True)
class Subset:
    """Rows that were gathered from the step's, for an adapter or for experts."""

    items: Pointer
    """The row indices."""
    count: Pointer
    capacity: int


@dataclass(frozen=True, eq=False)
class Buffer:
    """Activations. Once the decoder drops its last reference to one, later operations reuse the memory."""

    grid: Grid
    width: int
    row_infos: StepList | Subset
    """The rows that it holds: all of the step's, its logit rows, or a subset."""

    @property
    def memory(self) -> NDArray[np.float32]:
        return np.asarray(self.grid.start.owner).reshape(-1, self.grid.stride)[:, : self.width]


class GraphRecorder:
    def __init__(self, rounds_to_int8: bool) -> None:
        self.recording = Recording()
        self._rounds_to_int8 = rounds_to_int8
        self._activations = Arena()
        self._free_grids: defaultdict[tuple[int, int], list[Grid]] = defaultdict(list)
        self._zeros: dict[int, Pointer] = {}
        self._rounded: dict[tuple[int, int], Grid] = {}

    def add(self, kernel: Kernel, job: tuple[Any, ...], work: WorkSize, scratch_floats: int = 0) -> None:
        self.recording.add(kernel, job, work, scratch_floats)

    def buffer(self, width: int, row_infos: StepList | Subset) -> Buffer:
        # A stride of an odd number of cache lines spreads a tile's rows over different cache sets.
        stride = round_up(width, BLOCK) + LANES
        free = self._free_grids[row_infos.capacity, stride]
        if not free:
            free.append(Grid(Pointer(self._activations.zeros(row_infos.capacity * stride)), stride))
        buffer = Buffer(free.pop(), width, row_infos)
        weakref.finalize(buffer, free.append, buffer.grid)
        return buffer

    def gather(self, rows: Buffer, indices: Pointer, row_infos: StepList | Subset) -> Buffer:
        out = self.buffer(rows.width, row_infos)
        self.add(rowwise.gather, rowwise.Gather(rows.grid, indices, out.grid), each_row(out))
        return out

    def scale(self, rows: Grid, factor: float, residual: Buffer | None, out: Buffer) -> Buffer:
        addend = residual.grid if residual else self.zero_rows(out.width)
        job = rowwise.Scale(rows, float(factor), addend, round_up(out.width, BLOCK), out.grid)
        self.add(rowwise.scale, job, each_row(out))
        return out

    def accumulator(self, width: int, row_infos: StepList | Subset, start: Buffer | None) -> Buffer:
        return self.scale(self.zero_rows(width), 0.0, start, self.buffer(width, row_infos))

    def scatter(self, rows: Buffer, indices: Pointer, sums: Buffer) -> None:
        self.add(rowwise.scatter, rowwise.Scatter(rows.grid, indices, rows.width, sums.grid), each_row(rows))

    def product(self, rows: Buffer, matrix: PackedMatrix, out: Buffer) -> matmul.Product:
        """The arguments for a matmul of all rows, with no activation or residual, for callers to amend."""
        grid, row_floats, block_floats = rows.grid, rows.grid.stride, BLOCK
        if matrix.layout.has_scales:
            largest_int8 = (
                rounding.largest_int8_for(matrix.layout) if self._rounds_to_int8 else rounding.INT16
            )
            form = rounding.RowFormat.of(matrix.layout, largest_int8)
            grid = self._round(self._reorder(rows, matrix.order) if matrix.order else rows, matrix, form)
            row_floats, block_floats = form.groups * form.group_words, grid.stride
        zeros = self.zero_rows(matrix.outputs)
        return matmul.Product(
            rows=grid,
            row_floats=row_floats,
            block_floats=block_floats,
            row_counts=Grid(rows.row_infos.count, 0),
            panels=matrix.panels,
            bias=matrix.bias or zeros.start,
            activation=NO_ACTIVATION,
            is_gated=int(matrix.is_gated),
            residual=zeros,
            out=out.grid,
        )

    def multiply(self, product: matmul.Product, matrix: PackedMatrix, out: Buffer) -> None:
        work = WorkSize(out.row_infos.count, per_row=0, fixed=matrix.panel_count)
        self.add(matmul.multiply, product, work, matmul.SCRATCH_FLOATS)

    def zero_rows(self, width: int) -> Grid:
        if width not in self._zeros:
            self._zeros[width] = Pointer(np.zeros(round_up(width, PANEL), np.float32))
        return Grid(self._zeros[width], 0)

    def _reorder(self, rows: Buffer, order: Pointer) -> Buffer:
        out = self.buffer(rows.width, rows.row_infos)
        job = rowwise.Reorder(rows.grid, order, rows.width, out.grid)
        self.add(rowwise.reorder, job, each_row(out))
        return out

    def _round(self, rows: Buffer, matrix: PackedMatrix, form: rounding.RowFormat) -> Grid:
        blocks = matrix.panels.blocks
        stride = round_up(rows.row_infos.capacity * form.groups * form.group_words, BLOCK) + LANES
        if (blocks, stride) not in self._rounded:
            self._rounded[blocks, stride] = Grid(Pointer(self._activations.zeros(blocks * stride)), stride)
        out = self._rounded[blocks, stride]
        job = rounding.Round(rows.grid, round_up(rows.width, BLOCK), blocks, form, out)
        self.add(rounding.round_rows, job, each_row(rows), form.group)
        return Grid(Pointer(out.start.owner, str(form.largest_int8)), stride)


def from_column(grid: Grid, column: int) -> Grid:
    assert isinstance(grid.start.owner, np.ndarray)
    return Grid(Pointer(grid.start.owner[column:]), grid.stride)


def each_row(rows: Buffer) -> WorkSize:
    return WorkSize(rows.row_infos.count, grain=_ROW_GRAIN)
