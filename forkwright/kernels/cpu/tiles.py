"""A microkernel's tile: up to `TILE_ROWS` rows by 32 columns, accumulated in registers.

Code is generated for each tile height. In all of them floats are added in input order and integers are added
exactly, so a row's result depends neither on its tile's height nor on the other rows.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from forkwright.kernels.cpu import emit, host
from forkwright.kernels.cpu.emit import FLOAT_VECTOR, I64, LANES, Builder, Value

Column: TypeAlias = Callable[[int], Value]
"""Emits the load of one element of a tile's row, broadcast to every lane."""


class Step(NamedTuple):
    """One word of each row, and the vector that it multiplies in each half of a tile."""

    words: Column
    vectors: Sequence[Value]


class Tile:
    """The accumulators of `height` rows, for one or both halves of the 32 columns."""

    def __init__(self, builder: Builder, height: int, halves: Sequence[Value]) -> None:
        self.builder = builder
        self.height = height
        self.halves = halves
        self.cells = [(row, index) for row in range(height) for index in range(len(halves))]
        self._sums: dict[tuple[int, int], Value] = {}

    def cell(self, grid: Value, row: int, index: int) -> Value:
        start, stride = emit.fields(self.builder, grid)
        return emit.offset(self.builder, start, (row, stride), (self.halves[index], LANES))

    def column(self, grid: Value, kind: Any, *column: Any) -> Column:
        builder = self.builder
        start, stride = emit.fields(builder, grid)
        top = emit.offset(builder, start, *column)
        return lambda row: emit.splat(
            builder, emit.read(builder, emit.offset(builder, top, (row, stride)), kind)
        )

    def clear(self, zeros: Value) -> None:
        self.fill(lambda _row: zeros)

    def fill(self, column: Column) -> None:
        self._sums = {(row, index): emit.variable(self.builder, column(row)) for row, index in self.cells}

    def load(self, grid: Value) -> None:
        for cell in self.cells:
            value = emit.read(self.builder, self.cell(grid, *cell), FLOAT_VECTOR)
            self._sums[cell] = emit.variable(self.builder, value)

    def sum(self, row: int, index: int) -> Value:
        return self.builder.load(self._sums[row, index])

    def set(self, row: int, index: int, value: Value) -> None:
        self.builder.store(value, self._sums[row, index])

    def store(self, grid: Value) -> None:
        for cell in self.cells:
            emit.write(self.builder, self.cell(grid, *cell), self.sum(*cell))

    def accumulate(self, column: Column, vectors: Sequence[Value], add: Any = emit.multiply_add) -> None:
        """Add the outer product of a column of the rows with a vector for each half."""
        for row in range(self.height):
            factor = column(row)
            for index, vector in enumerate(vectors):
                self.set(row, index, add(self.builder, factor, vector, self.sum(row, index)))


def each_shape(builder: Builder, height: Value) -> Iterator[Tile]:
    """Emit a switch on `height`, yielding each case's tile. A tall tile loops over the two halves."""
    end = builder.append_basic_block("tile.end")
    switch = builder.switch(height, end)
    for rows in range(1, host.TILE_ROWS + 1):
        case = builder.append_basic_block(f"tile.{rows}")
        switch.add_case(I64(rows), case)
        builder.position_at_end(case)
        if 2 * rows <= host.ACCUMULATORS:
            yield Tile(builder, rows, [0, 1])
        else:
            with emit.loop(builder, 2) as half:
                yield Tile(builder, rows, [half])
        builder.branch(end)
    builder.position_at_end(end)
