"""The microkernels of attention, which multiply queries by keys and weights by values in the pages."""

from collections.abc import Callable, Sequence
from typing import Any

from numba import types

from forkwright.kernels.cpu import emit
from forkwright.kernels.cpu.compiler import FLOATS, primitive
from forkwright.kernels.cpu.emit import F32, FLOAT_VECTOR, I32, I64, INTEGER_VECTOR, LANES, Builder, Value
from forkwright.kernels.cpu.layouts import LAYOUTS
from forkwright.kernels.cpu.multiplier import Multiplier
from forkwright.kernels.cpu.rounding import CORRECTION, SCALE
from forkwright.kernels.cpu.tiles import Column, Step, Tile, each_shape
from forkwright.protocol.step import PAGE_TOKENS

BLOCK_PAGES = 4
SCORE_ROW = BLOCK_PAGES * PAGE_TOKENS
"""The number of scores per query and block. They are overwritten with the rounded softmax weights."""

CACHE_LAYOUTS = {8: LAYOUTS["int8/32"], 16: LAYOUTS["int16"]}
"""By the pool's bits, the layout of weights whose codes are stored and multiplied as the pool's are."""

_INTEGER = types.int64


class _PoolReader:
    """The pool pointer's `layout` is the `largest_int8` of the rows that multiply it."""

    def __init__(self, builder: Builder, pool: Value, kind: Any) -> None:
        layout = CACHE_LAYOUTS[kind[0].dtype.bitwidth]
        self._builder, self._pool = builder, pool
        self.multiplier = Multiplier(layout, int(kind[0].layout))
        self.lane_inputs = layout.codes.lane_inputs
        self.line = self.lane_inputs * LANES

    def page(self, pages: Value, index: Value) -> Value:
        builder = self._builder
        start, stride = emit.fields(builder, self._pool)
        number = builder.zext(builder.load(emit.offset(builder, pages, index)), I64)
        return emit.offset(builder, start, (number, stride))

    def accumulate(
        self, tile: Tile, lines: Sequence[Value], ahead: Sequence[Value], words: Callable[[int], Column]
    ) -> None:
        """Multiply a cache line for each half by the rows' words, and prefetch the lines `ahead`."""
        builder = self._builder
        for line in ahead:
            emit.prefetch(builder, line)
        halves = [self.multiplier.operands(builder, [emit.read(builder, at, INTEGER_VECTOR)]) for at in lines]
        steps = (Step(words(word), vectors) for word, vectors in enumerate(zip(*halves, strict=True)))
        self.multiplier.products.accumulate(tile, steps)


@primitive(types.void, _INTEGER, None, None, None, None, _INTEGER, FLOATS, typed=True)
def score_tile(
    builder: Builder,
    height: Value,
    queries: Value,
    keys: Value,
    pages: Value,
    ahead: Value,
    size: Value,
    scores: Value,
    *,
    kinds: Any,
) -> None:
    """`scores = queries @ keys` for two pages, unscaled. The keys of the pages `ahead` are prefetched.

    `queries` is transposed, with a row for each word, so that a tile's loads are contiguous.
    """
    reader = _PoolReader(builder, keys, kinds[2])
    first, pitch = emit.fields(builder, queries)
    lines = builder.udiv(size, I64(reader.lane_inputs))

    def words_at(tile: Tile, line: Value) -> Callable[[int], Column]:
        top = emit.offset(builder, first, (builder.mul(line, I64(reader.multiplier.vector_words)), pitch))
        return lambda word: tile.column((top, 1), I32, (word, pitch))

    for tile in each_shape(builder, height):
        starts = [[reader.page(own, half) for half in tile.halves] for own in (pages, ahead)]
        reader.multiplier.begin(tile, words_at(tile, lines)(CORRECTION))
        with emit.loop(builder, lines) as line:
            here, later = ([emit.offset(builder, at, (line, reader.line)) for at in own] for own in starts)
            reader.accumulate(tile, here, later, words_at(tile, line))
        for cell in tile.cells:
            score = builder.sitofp(tile.sum(*cell), FLOAT_VECTOR)
            emit.write(builder, tile.cell((scores, SCORE_ROW), *cell), score)


@primitive(types.void, _INTEGER, FLOATS, None, None, None, _INTEGER, None, typed=True)
def weigh_tile(
    builder: Builder,
    height: Value,
    weights: Value,
    values: Value,
    pages: Value,
    ahead: Value,
    count: Value,
    sums: Value,
    *,
    kinds: Any,
) -> None:
    """`sums += weights @ values` for 32 dimensions of `count` pages. The pages `ahead` are prefetched."""
    reader, rows = _PoolReader(builder, values, kinds[2]), (weights, SCORE_ROW)
    page_lines, line_words = PAGE_TOKENS // reader.lane_inputs, reader.multiplier.vector_words
    trailer = BLOCK_PAGES * page_lines * line_words

    def words_at(tile: Tile, page: Value, line: Value) -> Callable[[int], Column]:
        return lambda word: tile.column(rows, I32, (page, page_lines * line_words), (line, line_words), word)

    for tile in each_shape(builder, height):
        reader.multiplier.begin(tile, tile.column(rows, I32, trailer + CORRECTION))
        with emit.loop(builder, count) as page:
            starts = [reader.page(own, page) for own in (pages, ahead)]
            with emit.loop(builder, page_lines) as line:
                places = [((line, 2 * reader.line), (half, reader.line)) for half in tile.halves]
                here, later = ([emit.offset(builder, at, *place) for place in places] for at in starts)
                reader.accumulate(tile, here, later, words_at(tile, page, line))
        scales = tile.column(rows, F32, trailer + SCALE)
        for row, half in tile.cells:
            cell, product = tile.cell(sums, row, half), builder.sitofp(tile.sum(row, half), FLOAT_VECTOR)
            before = emit.read(builder, cell, FLOAT_VECTOR)
            emit.write(builder, cell, emit.multiply_add(builder, product, scales(row), before))
