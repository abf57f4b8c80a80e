"""The matmul microkernel, for each layout of weights and format of rows."""

from collections.abc import Iterator
from typing import Any

from numba import types

from forkwright.kernels.cpu import emit
from forkwright.kernels.cpu.compiler import FLOATS, primitive
from forkwright.kernels.cpu.emit import F32, FLOAT_VECTOR, I32, I64, LANES, Builder, Value
from forkwright.kernels.cpu.layouts import LAYOUTS, WeightLayout
from forkwright.kernels.cpu.memory import CACHE_LINE
from forkwright.kernels.cpu.multiplier import Multiplier
from forkwright.kernels.cpu.rounding import CORRECTION, SCALE, TOTAL
from forkwright.kernels.cpu.tiles import Step, Tile, each_shape


class _Prefetcher:
    """Emits prefetches at an even rate through a loop, so that memory reads overlap the arithmetic."""

    def __init__(self, builder: Builder, ahead: Value, layout: WeightLayout) -> None:
        start, bytes_per_block = emit.fields(builder, ahead)
        half_lines = -(-layout.block_bytes // (2 * CACHE_LINE))
        code_lines = layout.groups * layout.group_runs * layout.codes.run_lines
        self._run_lines = layout.codes.run_lines
        self._group_lines = -(-(half_lines - code_lines) // layout.groups)
        calls = 2 * (code_lines + layout.groups * self._group_lines)
        self._builder = builder
        self._cursor = emit.variable(builder, start)
        self._step_bytes = builder.udiv(builder.add(bytes_per_block, I64(calls - 1)), I64(calls))

    def for_run(self, tile: Tile) -> None:
        self._emit(self._run_lines * len(tile.halves))

    def for_scales(self, tile: Tile) -> None:
        self._emit(self._group_lines * len(tile.halves))

    def _emit(self, count: int) -> None:
        for _ in range(count):
            cursor = self._builder.load(self._cursor)
            emit.prefetch(self._builder, cursor)
            self._builder.store(emit.offset(self._builder, cursor, self._step_bytes), self._cursor)


@primitive(types.void, types.int64, None, None, types.int64, None, None, typed=True)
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

    Rounded rows are block-major, so their `rows.stride` is between blocks, not between rows. Their pointer's
    `layout` is their `largest_int8`.
    """
    layout = LAYOUTS[kinds[2].layout]
    prefetcher = _Prefetcher(builder, ahead, layout)
    for tile in each_shape(builder, height):
        if not layout.has_scales:
            _multiply_floats(tile, layout, rows, panel, blocks, sums, prefetcher)
            continue
        kernel = _GroupKernel(tile, layout, Multiplier(layout, int(kinds[1][0].layout)), prefetcher)
        start, stride = emit.fields(builder, rows)
        with emit.loop(builder, blocks) as index, emit.loop(builder, layout.groups) as group:
            block = emit.offset(builder, panel, (index, layout.block_bytes))
            kernel.add_group(emit.offset(builder, start, (index, stride)), block, group, sums)


def _multiply_floats(
    tile: Tile,
    layout: WeightLayout,
    rows: Value,
    panel: Value,
    blocks: Value,
    sums: Value,
    prefetcher: _Prefetcher,
) -> None:
    builder = tile.builder
    tile.load(sums)
    with emit.loop(builder, builder.mul(blocks, I64(layout.group_runs))) as run:
        prefetcher.for_run(tile)
        halves = [layout.run(builder, panel, run, half) for half in tile.halves]
        for step, vectors in enumerate(zip(*halves, strict=True)):
            tile.accumulate(tile.column(rows, F32, (run, layout.codes.run_inputs), step), vectors)
    tile.store(sums)


class _GroupKernel:
    """Emits a group's exact integer dot products, and adds them, scaled, to the float sums."""

    def __init__(
        self, tile: Tile, layout: WeightLayout, multiplier: Multiplier, prefetcher: _Prefetcher
    ) -> None:
        self._tile, self._builder, self._prefetcher = tile, tile.builder, prefetcher
        self._layout, self._multiplier = layout, multiplier
        self._form, self._products = multiplier.form, multiplier.products
        self._run_words = multiplier.vector_words * layout.codes.run_vectors

    def add_group(self, rows: Value, block: Value, group: Value, sums: Value) -> None:
        builder, tile, form, group_runs = self._builder, self._tile, self._form, self._layout.group_runs
        rows = emit.offset(builder, rows, (group, form.group_words)), form.groups * form.group_words
        self._multiplier.begin(tile, tile.column(rows, I32, form.value_words + CORRECTION))
        self._prefetcher.for_scales(tile)
        at_once = min(group_runs, -(-self._products.steps // self._run_words))
        with emit.loop(builder, group_runs // at_once) as index:
            runs = [builder.add(builder.mul(index, I64(at_once)), I64(run)) for run in range(at_once)]
            steps = (step for run in runs for step in self._steps(rows, block, group, run))
            self._products.accumulate(tile, steps)
        self._add_scaled(rows, block, group, sums)

    def _steps(self, rows: Value, block: Value, group: Value, run: Value) -> Iterator[Step]:
        builder, tile = self._builder, self._tile
        self._prefetcher.for_run(tile)
        index = builder.add(builder.mul(group, I64(self._layout.group_runs)), run)
        runs = (self._layout.run(builder, block, index, half) for half in tile.halves)
        halves = [self._multiplier.operands(builder, each) for each in runs]
        for word, vectors in enumerate(zip(*halves, strict=True)):
            yield Step(tile.column(rows, I32, (run, self._run_words), word), vectors)

    def _add_scaled(self, rows: Value, block: Value, group: Value, sums: Value) -> None:
        builder, tile, layout = self._builder, self._tile, self._layout
        row_scales, row_totals = (
            tile.column(rows, F32, self._form.value_words + at) for at in (SCALE, TOTAL)
        )
        scales = [layout.scales(builder, block, group, half) for half in tile.halves]
        offsets = [layout.offsets(builder, block, group, half) for half in tile.halves if layout.has_offsets]
        for row in range(tile.height):
            row_scale, row_total = row_scales(row), row_totals(row)
            for half, scale in enumerate(scales):
                product = builder.fmul(builder.sitofp(tile.sum(row, half), FLOAT_VECTOR), scale)
                if offsets:
                    product = emit.multiply_add(builder, offsets[half], row_total, product)
                cell = tile.cell(sums, row, half)
                before = emit.read(builder, cell, FLOAT_VECTOR)
                emit.write(builder, cell, emit.multiply_add(builder, product, row_scale, before))


@primitive(types.void, None, types.int64, FLOATS, typed=True)
def unpack_block(builder: Builder, block: Value, half: Value, out: Value, *, kinds: Any) -> None:
    """Write one half of a block as floats: a vector for each input. A rotation is not undone."""
    layout = LAYOUTS[kinds[0].layout]
    with emit.loop(builder, layout.groups * layout.group_runs) as run:
        vectors = list(layout.run(builder, block, run, half))
        if layout.has_scales:
            vectors = _dequantize(
                builder, layout, vectors, block, builder.udiv(run, I64(layout.group_runs)), half
            )
        for step, vector in enumerate(vectors):
            at = emit.offset(builder, out, (run, layout.codes.run_inputs * LANES), step * LANES)
            emit.write(builder, at, vector)


def _dequantize(
    builder: Builder, layout: WeightLayout, vectors: list[Value], block: Value, group: Value, half: Value
) -> list[Value]:
    scales, zero = layout.scales(builder, block, group, half), emit.constant(FLOAT_VECTOR, float(layout.zero))
    offsets = emit.constant(FLOAT_VECTOR, 0.0)
    if layout.has_offsets:
        offsets = layout.offsets(builder, block, group, half)
    count = layout.codes.lane_inputs
    kind, convert = (emit.PAIR_VECTOR, builder.sitofp) if count == 2 else (emit.BYTE_VECTOR, builder.uitofp)
    inputs = [
        emit.shuffle(builder, builder.bitcast(vector, kind), range(first, count * LANES, count))
        for vector in vectors
        for first in range(count)
    ]
    levels = [builder.fsub(convert(codes, FLOAT_VECTOR), zero) for codes in inputs]
    return [emit.multiply_add(builder, level, scales, offsets) for level in levels]
