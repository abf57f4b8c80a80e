"""Row-wise kernels: embedding, RoPE angles, norms, scaling, gather and scatter.

Each takes the named tuple above it as its arguments, and a work item is a row. Rows are zero-padded to whole
blocks. Buffers are reused, so every kernel also writes its padding.
"""

import math
from typing import NamedTuple

import numpy as np

from forkwright.kernels.cpu.compiler import compiled
from forkwright.kernels.cpu.emit import LANES
from forkwright.kernels.cpu.layouts import BLOCK, PANEL
from forkwright.kernels.cpu.matmul import Panels
from forkwright.kernels.cpu.matmul_tiles import unpack_block
from forkwright.kernels.cpu.memory import Grid, Pointer
from forkwright.kernels.cpu.rotation import rotate
from forkwright.kernels.cpu.vectors import (
    first_lanes,
    load,
    load_first,
    multiply_add,
    sigmoid,
    splat,
    store,
    store_first,
    total,
)


@compiled
def row_of(grid: Grid, row: int) -> Pointer:
    return grid.start + row * grid.stride


@compiled
def clear_padding(grid: Grid, row: int, width: int) -> None:
    for column in range(width, -(-width // BLOCK) * BLOCK):
        row_of(grid, row)[column] = 0.0


@compiled
def sum_of_squares(values: Pointer, count: int) -> float:
    squares = splat(0.0)
    for index in range(0, count, LANES):
        own = first_lanes(load(values + index), count - index)
        squares = multiply_add(own, own, squares)
    result: float = total(squares)
    return result


class Embed(NamedTuple):
    row_infos: Pointer
    table: Panels
    is_rotated: int
    width: int
    out: Grid


def embed(job: Pointer, first: int, last: int, scratch: Pointer) -> None:
    """Look tokens up in the packed LM head's layout, so that tied embeddings are stored only once."""
    row_infos, (weights, blocks, block_bytes, block_inputs), is_rotated, width, out = job[0]
    for row in range(first, last):
        panel, column = divmod(row_infos[row].token, PANEL)
        for block in range(blocks):
            unpack_block(weights + (panel * blocks + block) * block_bytes, column // LANES, scratch)
            for index in range(block_inputs):
                scratch[index] = scratch[index * LANES + column % LANES]
            if is_rotated:
                rotate(scratch, scratch)
            for index in range(min(block_inputs, width - block * block_inputs)):
                row_of(out, row)[block * block_inputs + index] = scratch[index]
        clear_padding(out, row, width)


class RowFeatures(NamedTuple):
    is_image: int
    values: Pointer
    """All of the row's levels."""


class WithImages(NamedTuple):
    """Arguments of `with_images`, which works in place."""

    rows: Grid
    row_numbers: Pointer
    """Each row's index in `features`, since only the logit rows may be left."""
    features: Pointer
    level: int
    width: int


def with_images(job: Pointer, first: int, last: int, _scratch: Pointer) -> None:
    rows, row_numbers, features, level, width = job[0]
    for row in range(first, last):
        (is_image, values), target = features[row_numbers[row]], row_of(rows, row)
        for column in range(width if is_image else 0):
            target[column] = values[level * width + column] + (target[column] if level else np.float32(0))


class RopeCosSin(NamedTuple):
    row_infos: Pointer
    has_axes: int
    axes: Pointer
    rope_positions: Pointer
    """With axes: three for each row."""
    frequencies: Pointer
    pairs: int
    scale: float
    out: Grid


def rope_cos_sin(job: Pointer, first: int, last: int, _scratch: Pointer) -> None:
    row_infos, has_axes, axes, rope_positions, frequencies, pairs, scale, out = job[0]
    for row in range(first, last):
        target = row_of(out, row)
        for index in range(pairs):
            position = rope_positions[row][int(axes[index])] if has_axes else row_infos[row].position
            # Models are trained with the angle rounded to float32.
            angle = np.float64(np.float32(position) * frequencies[index])
            target[index], target[pairs + index] = math.cos(angle) * scale, math.sin(angle) * scale
        for index in range(2 * pairs, out.stride):
            target[index] = 0.0


class Norm(NamedTuple):
    rows: Grid
    width: int
    group: int
    weight: Pointer
    epsilon: float
    out: Grid


def norm(job: Pointer, first: int, last: int, _scratch: Pointer) -> None:
    rows, width, group, weight, epsilon, out = job[0]
    for row in range(first, last):
        source, target = row_of(rows, row), row_of(out, row)
        for start in range(0, width, group):
            factor = 1.0 / math.sqrt(sum_of_squares(source + start, group) / group + epsilon)
            for column in range(start, start + group, LANES):
                left = start + group - column
                store_first(
                    target + column, load(source + column) * factor * load_first(weight + column, left), left
                )
        clear_padding(out, row, width)


class NormHeads(NamedTuple):
    """Arguments of `norm_heads`, which works in place. Heads are contiguous, without padding."""

    projected: Grid
    head_size: int
    head_counts: tuple[int, ...]
    """How many query, key and value heads to normalize."""
    weights: tuple[Pointer, ...]
    epsilon: float


def norm_heads(job: Pointer, first: int, last: int, _scratch: Pointer) -> None:
    projected, size, head_counts, weights, epsilon = job[0]
    for row in range(first, last):
        values = row_of(projected, row)
        for part, weight in enumerate(weights):
            for _ in range(head_counts[part]):
                factor = np.float32(1.0 / math.sqrt(sum_of_squares(values, size) / size + epsilon))
                for index in range(size):
                    values[index] *= factor * weight[index]
                values = values + size


class Scale(NamedTuple):
    rows: Grid
    factor: float
    residual: Grid
    width: int
    out: Grid


def scale(job: Pointer, first: int, last: int, _scratch: Pointer) -> None:
    rows, factor, residual, width, out = job[0]
    for row in range(first, last):
        source, addend, target = row_of(rows, row), row_of(residual, row), row_of(out, row)
        for column in range(0, width, LANES):
            store(target + column, multiply_add(load(source + column), factor, load(addend + column)))


class Cap(NamedTuple):
    """Arguments of `cap`, which soft-caps logits in place."""

    rows: Grid
    width: int
    limit: float


def cap(job: Pointer, first: int, last: int, _scratch: Pointer) -> None:
    rows, width, limit = job[0]
    for row in range(first, last):
        for column in range(0, width, LANES):
            values = row_of(rows, row) + column
            store(values, sigmoid(load(values) * (2.0 / limit)) * (2.0 * limit) - limit)


class Gather(NamedTuple):
    rows: Grid
    chosen: Pointer
    out: Grid


def gather(job: Pointer, first: int, last: int, _scratch: Pointer) -> None:
    rows, chosen, out = job[0]
    for row in range(first, last):
        source, target = row_of(rows, chosen[row]), row_of(out, row)
        for column in range(0, out.stride, LANES):
            store(target + column, load(source + column))


class Scatter(NamedTuple):
    """Arguments of `scatter`, which adds each of `rows` to its `chosen` row of `sums`."""

    rows: Grid
    chosen: Pointer
    width: int
    sums: Grid


def scatter(job: Pointer, first: int, last: int, _scratch: Pointer) -> None:
    rows, chosen, width, sums = job[0]
    for row in range(first, last):
        source, target = row_of(rows, row), row_of(sums, chosen[row])
        for column in range(0, width, LANES):
            store(target + column, load(source + column) + load(target + column))


class Reorder(NamedTuple):
    rows: Grid
    order: Pointer
    width: int
    out: Grid


def reorder(job: Pointer, first: int, last: int, _scratch: Pointer) -> None:
    rows, order, width, out = job[0]
    for row in range(first, last):
        source, target = row_of(rows, row), row_of(out, row)
        for column in range(width):
            target[column] = source[order[column]]
        for column in range(width, out.stride):
            target[column] = 0.0
