"""Matmul and attention microkernels: up to `TILE_ROWS` rows by 32 columns, accumulated in registers.

Code is generated for each tile height. In all of them floats are added in input order and integers are added
exactly, so a row's result depends neither on its tile's height nor on the other rows.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from numba import types

from forkwright.kernels.cpu import emit, host
from forkwright.kernels.cpu.compiler import FLOATS, primitive
from forkwright.kernels.cpu.emit import F32, FLOAT_VECTOR, I32, I64, INTEGER_VECTOR, LANES, Builder, Value
from forkwright.kernels.cpu.layouts import LAYOUTS, PAIR_VECTOR, WeightLayout
from forkwright.protocol.step import PAGE_TOKENS

BLOCK_PAGES = 4
SCORE_ROW = BLOCK_PAGES * PAGE_TOKENS
"""The number of scores per query and block. They are overwritten with int16 weights and their scale."""

_INTEGER = types.int64
_NO_SUMS = emit.constant(INTEGER_VECTOR, 0)
_ZEROS = emit.constant(FLOAT_VECTOR, 0.0)


class _Tile:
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

    def column(self, grid: Value, kind: Any, *column: Any) -> Callable[[int], Value]:
        """Returns a function that loads a row's element at `column`, broadcast to every lane."""
        builder = self.builder
        start, stride = emit.fields(builder, grid)
        top = emit.offset(builder, start, *column)
        return lambda row: emit.splat(
            builder, emit.read(builder, emit.offset(builder, top, (row, stride)), kind)
        )

    def clear(self, zeros: Value) -> None:
        self._sums = {cell: emit.variable(self.builder, zeros) for cell in self.cells}

    def load(self, grid: Value) -> None:
        for cell in self.cells:
            value = emit.read(self.builder, self.cell(grid, *cell), FLOAT_VECTOR)
            self._sums[cell] = emit.variable(self.builder, value)

    def sum(self, row: int, index: int) -> Value:
        return self.builder.load(self._sums[row, index])

    def store(self, grid: Value) -> None:
        for cell in self.cells:
            emit.write(self.builder, self.cell(grid, *cell), self.sum(*cell))

    def accumulate(
        self, column: Callable[[int], Value], vectors: Sequence[Value], add: Any = emit.multiply_add
    ) -> None:
        """Add the outer product of a column of the rows with a vector for each half."""
        for row in range(self.height):
            factor = column(row)
            for index, vector in enumerate(vectors):
                updated = add(self.builder, factor, vector, self.sum(row, index))
                self.builder.store(updated, self._sums[row, index])


def _each_shape(builder: Builder, height: Value) -> Iterator[_Tile]:
    """Emit a switch on `height`, yielding each case's tile. A tall tile loops over the two halves."""
    end = builder.append_basic_block("tile.end")
    switch = builder.switch(height, end)
    for rows in range(1, host.TILE_ROWS + 1):
        case = builder.append_basic_block(f"tile.{rows}")
        switch.add_case(I64(rows), case)
        builder.position_at_end(case)
        if 2 * rows <= host.ACCUMULATORS:
            yield _Tile(builder, rows, [0, 1])
        else:
            with emit.loop(builder, 2) as half:
                yield _Tile(builder, rows, [half])
        builder.branch(end)
    builder.position_at_end(end)


class _Prefetcher:
    """Emits prefetches at an even rate through a loop, so that memory reads overlap the arithmetic."""

    def __init__(self, builder: Builder, ahead: Value, calls_per_block: int) -> None:
        start, bytes_per_block = emit.fields(builder, ahead)
        self._builder = builder
        self._cursor = emit.variable(builder, start)
        self._step_bytes = builder.udiv(
            builder.add(bytes_per_block, I64(calls_per_block - 1)), I64(calls_per_block)
        )

    def step(self, tile: _Tile) -> None:
        for _ in tile.halves:
            cursor = self._builder.load(self._cursor)
            emit.prefetch(self._builder, cursor)
            self._builder.store(emit.offset(self._builder, cursor, self._step_bytes), self._cursor)


@primitive(types.void, _INTEGER, None, None, _INTEGER, None, None, typed=True)
def multiply_tile(
    builder: Builder,
    height: Value,
    rows: Value,
    panel: Value,
    blocks: Value,
    sums: Value,
    ahead: Value,
    *,
    kinds: Any,
) -> None:
    """`sums += rows @ panel`, over `blocks` blocks. For each block, `ahead.stride` more bytes are prefetched.

    Quantized rows are block-major, so their `rows.stride` is between blocks, not between rows.
    """
    layout = LAYOUTS[kinds[2].layout]
    prefetcher = _Prefetcher(builder, ahead, 2 * (layout.half_lines + layout.has_scales * layout.groups))
    for tile in _each_shape(builder, height):
        if layout.has_scales:
            with emit.loop(builder, blocks) as index:
                block = emit.offset(builder, panel, (index, layout.block_bytes))
                start, stride = emit.fields(builder, rows)
                rounded = emit.offset(builder, start, (index, stride)), layout.row_floats
                with emit.loop(builder, layout.groups) as group:
                    _multiply_integers(tile, layout, rounded, block, group, prefetcher)
                    _add_scaled(tile, layout, rounded, block, group, sums)
            continue
        tile.load(sums)
        with emit.loop(builder, builder.mul(blocks, I64(layout.half_lines))) as line:
            prefetcher.step(tile)
            lines = [layout.line(builder, panel, line, half) for half in tile.halves]
            for step, vectors in enumerate(zip(*lines, strict=True)):
                tile.accumulate(tile.column(rows, F32, (line, layout.line_inputs), step), vectors)
        tile.store(sums)


def _multiply_integers(
    tile: _Tile, layout: WeightLayout, rows: Value, block: Value, group: Value, prefetcher: _Prefetcher
) -> None:
    builder = tile.builder
    tile.clear(_NO_SUMS)
    prefetcher.step(tile)
    with emit.loop(builder, layout.group_lines) as index:
        prefetcher.step(tile)
        line = builder.add(builder.mul(group, I64(layout.group_lines)), index)
        lines = [layout.line(builder, block, line, half) for half in tile.halves]
        for step, vectors in enumerate(zip(*lines, strict=True)):
            pairs = tile.column(rows, I32, (line, layout.line_inputs // 2), step)
            tile.accumulate(pairs, vectors, _add_pair_products)


def _add_scaled(
    tile: _Tile, layout: WeightLayout, rows: Value, block: Value, group: Value, sums: Value
) -> None:
    builder = tile.builder
    row_scales = tile.column(rows, F32, layout.row_floats - 2)
    row_totals = tile.column(rows, F32, layout.row_floats - 1)
    scales = [layout.scales(builder, block, group, half) for half in tile.halves]
    offsets = [layout.offsets(builder, block, half) for half in tile.halves if layout.has_offsets]
    for row, half in tile.cells:
        cell = tile.cell(sums, row, half)
        product = builder.fmul(builder.sitofp(tile.sum(row, half), FLOAT_VECTOR), scales[half])
        updated = emit.multiply_add(builder, product, row_scales(row), emit.read(builder, cell, FLOAT_VECTOR))
        if offsets:
            updated = emit.multiply_add(builder, offsets[half], row_totals(row), updated)
        emit.write(builder, cell, updated)


def _add_pair_products(builder: Builder, pairs: Value, weights: Value, sums: Value) -> Value:
    """Multiply int16 by int16, and add each lane's two products to its int32 sum."""
    if "avx512vnni" in host.FEATURES:
        words = builder.bitcast(weights, INTEGER_VECTOR)
        return emit.call(builder, "llvm.x86.avx512.vpdpwssd.512", INTEGER_VECTOR, sums, pairs, words)
    pairs = builder.bitcast(pairs, PAIR_VECTOR)
    if "avx512bw" in host.FEATURES:
        products = emit.call(builder, "llvm.x86.avx512.pmaddw.d.512", INTEGER_VECTOR, pairs, weights)
    elif "avx2" in host.FEATURES:
        parts = []
        for lanes in (range(LANES), range(LANES, 2 * LANES)):
            operands = emit.shuffle(builder, pairs, range(LANES)), emit.shuffle(builder, weights, lanes)
            parts.append(emit.call(builder, "llvm.x86.avx2.pmadd.wd", emit.vector_of(I32, 8), *operands))
        products = emit.shuffle(builder, parts[0], range(LANES), parts[1])
    else:
        wide = builder.mul(*(builder.sext(part, emit.vector_of(I32, 2 * LANES)) for part in (pairs, weights)))
        products = builder.add(*(emit.shuffle(builder, wide, range(odd, 2 * LANES, 2)) for odd in (0, 1)))
    return builder.add(sums, products)


@primitive(types.void, None, _INTEGER, FLOATS, typed=True)
def unpack_block(builder: Builder, block: Value, half: Value, out: Value, *, kinds: Any) -> None:
    """Write one half of a block as floats: a vector for each input."""
    layout = LAYOUTS[kinds[0].layout]
    with emit.loop(builder, layout.half_lines) as line:
        vectors = layout.line(builder, block, line, half)
        if layout.has_scales:
            scales = layout.scales(builder, block, builder.udiv(line, I64(layout.group_lines)), half)
            offsets = layout.offsets(builder, block, half) if layout.has_offsets else _ZEROS
            integers = [
                emit.shuffle(builder, pair, range(odd, 2 * LANES, 2)) for pair in vectors for odd in (0, 1)
            ]
            floats = [builder.sitofp(vector, FLOAT_VECTOR) for vector in integers]
            vectors = [emit.multiply_add(builder, vector, scales, offsets) for vector in floats]
        for step, vector in enumerate(vectors):
            emit.write(
                builder, emit.offset(builder, out, (line, layout.line_inputs * LANES), step * LANES), vector
            )


def _read_pairs(builder: Builder, pointer: Value) -> Value:
    integers = emit.read(builder, pointer, emit.vector_of(pointer.type.pointee, 2 * LANES))
    return builder.sext(integers, PAIR_VECTOR)


def _page(builder: Builder, pool: Value, pages: Value, index: Value) -> Value:
    start, stride = emit.fields(builder, pool)
    return emit.offset(
        builder, start, (builder.zext(builder.load(emit.offset(builder, pages, index)), I64), stride)
    )


@primitive(types.void, _INTEGER, None, None, None, None, _INTEGER, FLOATS)
def score_tile(
    builder: Builder,
    height: Value,
    queries: Value,
    keys: Value,
    pages: Value,
    ahead: Value,
    size: Value,
    scores: Value,
) -> None:
    """`scores = queries @ keys` for two pages, unscaled. The keys of the pages `ahead` are prefetched.

    `queries` is transposed, with a row for each pair of dimensions, so that a tile's loads are contiguous.
    """
    first, pitch = emit.fields(builder, queries)
    for tile in _each_shape(builder, height):
        starts, later = ([_page(builder, keys, own, half) for half in tile.halves] for own in (pages, ahead))
        tile.clear(_NO_SUMS)
        with emit.loop(builder, builder.lshr(size, I64(1))) as pair:
            for start in later:
                emit.prefetch(builder, emit.offset(builder, start, (pair, 2 * LANES)))
            vectors = [
                _read_pairs(builder, emit.offset(builder, start, (pair, 2 * LANES))) for start in starts
            ]
            tile.accumulate(tile.column((first, 1), I32, (pair, pitch)), vectors, _add_pair_products)
        for cell in tile.cells:
            score = builder.sitofp(tile.sum(*cell), FLOAT_VECTOR)
            emit.write(builder, tile.cell((scores, SCORE_ROW), *cell), score)


@primitive(types.void, _INTEGER, FLOATS, None, None, None, _INTEGER, None)
def weigh_tile(
    builder: Builder,
    height: Value,
    weights: Value,
    values: Value,
    pages: Value,
    ahead: Value,
    count: Value,
    sums: Value,
) -> None:
    """`sums += weights @ values` for 32 dimensions of `count` pages. The pages `ahead` are prefetched."""
    for tile in _each_shape(builder, height):
        tile.clear(_NO_SUMS)
        with emit.loop(builder, count) as index:
            start, later = (_page(builder, values, own, index) for own in (pages, ahead))
            with emit.loop(builder, PAGE_TOKENS // 2) as pair:
                vectors = []
                for half in tile.halves:
                    line = (pair, 4 * LANES), (half, 2 * LANES)
                    emit.prefetch(builder, emit.offset(builder, later, *line))
                    vectors.append(_read_pairs(builder, emit.offset(builder, start, *line)))
                pairs = tile.column((weights, SCORE_ROW), I32, (index, PAGE_TOKENS // 2), pair)
                tile.accumulate(pairs, vectors, _add_pair_products)
        scales = tile.column((weights, SCORE_ROW), F32, SCORE_ROW // 2)
        for row, half in tile.cells:
            cell, product = tile.cell(sums, row, half), builder.sitofp(tile.sum(row, half), FLOAT_VECTOR)
            before = emit.read(builder, cell, FLOAT_VECTOR)
            emit.write(builder, cell, emit.multiply_add(builder, product, scales(row), before))
