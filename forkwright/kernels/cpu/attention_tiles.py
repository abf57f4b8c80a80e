"""The microkernels of attention, which multiply queries by keys and weights by values in the pages."""

from numba import types

from forkwright.kernels.cpu import emit
from forkwright.kernels.cpu.compiler import FLOATS, primitive
from forkwright.kernels.cpu.emit import (
    F32,
    FLOAT_VECTOR,
    I32,
    I64,
    INTEGER_VECTOR,
    LANES,
    PAIR_VECTOR,
    Builder,
    Value,
)
from forkwright.kernels.cpu.products import add_pair_products
from forkwright.kernels.cpu.tiles import each_shape
from forkwright.protocol.step import PAGE_TOKENS

BLOCK_PAGES = 4
SCORE_ROW = BLOCK_PAGES * PAGE_TOKENS
"""The number of scores per query and block. They are overwritten with int16 weights and their scale."""

_INTEGER = types.int64
_NO_SUMS = emit.constant(INTEGER_VECTOR, 0)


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
    for tile in each_shape(builder, height):
        starts, later = ([_page(builder, keys, own, half) for half in tile.halves] for own in (pages, ahead))
        tile.clear(_NO_SUMS)
        with emit.loop(builder, builder.lshr(size, I64(1))) as pair:
            for start in later:
                emit.prefetch(builder, emit.offset(builder, start, (pair, 2 * LANES)))
            vectors = [
                _read_pairs(builder, emit.offset(builder, start, (pair, 2 * LANES))) for start in starts
            ]
            tile.accumulate(tile.column((first, 1), I32, (pair, pitch)), vectors, add_pair_products)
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
    for tile in each_shape(builder, height):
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
                tile.accumulate(pairs, vectors, add_pair_products)
        scales = tile.column((weights, SCORE_ROW), F32, SCORE_ROW // 2)
        for row, half in tile.cells:
            cell, product = tile.cell(sums, row, half), builder.sitofp(tile.sum(row, half), FLOAT_VECTOR)
            before = emit.read(builder, cell, FLOAT_VECTOR)
            emit.write(builder, cell, emit.multiply_add(builder, product, scales(row), before))
