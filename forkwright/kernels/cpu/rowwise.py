"""The small kernels. In each, a unit is a row.

Rows are padded with zeros to whole blocks. Buffers are reused, so every kernel writes its padding too.
"""

import math
from typing import NamedTuple

import numpy as np

from forkwright.kernels.cpu.compiler import compiled
from forkwright.kernels.cpu.emit import LANES
from forkwright.kernels.cpu.layouts import BLOCK, PANEL
from forkwright.kernels.cpu.matmul import Panels
from forkwright.kernels.cpu.memory import Grid, Pointer
from forkwright.kernels.cpu.tiles import QUANTIZED_BLOCK, unpack_block
from forkwright.kernels.cpu.vectors import (
    largest,
    load,
    magnitude,
    maximum,
    multiply_add,
    nearest_whole,
    splat,
    store,
    store_int16,
    total,
)

EMBED_SCRATCH_FLOATS = BLOCK * LANES

_INT16_LIMIT = 32767.0


@compiled
def row_of(grid: Grid, row: int) -> Pointer:
    return grid.start + row * grid.stride


class Embed(NamedTuple):
    places: Pointer
    table: Panels
    out: Grid


def embed(job: Pointer, first: int, last: int, scratch: Pointer) -> None:
    """Read from the packed table, so that tied embeddings are held only once."""
    places, (weights, blocks, block_bytes), out = job[0]
    for row in range(first, last):
        panel, column = divmod(places[row].token, PANEL)
        for block in range(blocks):
            unpack_block(weights + (panel * blocks + block) * block_bytes, column // LANES, scratch)
            for index in range(BLOCK):
                row_of(out, row)[block * BLOCK + index] = scratch[index * LANES + column % LANES]


class Rotation(NamedTuple):
    places: Pointer
    frequencies: Pointer
    count: int
    scale: float
    out: Grid


def rotation(job: Pointer, first: int, last: int, _scratch: Pointer) -> None:
    places, frequencies, count, scale, out = job[0]
    for row in range(first, last):
        target = row_of(out, row)
        for index in range(count):
            # Models are trained with the angle rounded to float32.
            angle = np.float64(np.float32(places[row].position) * frequencies[index])
            target[index], target[count + index] = math.cos(angle) * scale, math.sin(angle) * scale
        for index in range(2 * count, out.stride):
            target[index] = 0.0


class Norm(NamedTuple):
    rows: Grid
    width: int
    weight: Pointer
    epsilon: float
    out: Grid


def norm(job: Pointer, first: int, last: int, _scratch: Pointer) -> None:
    rows, width, weight, epsilon, out = job[0]
    for row in range(first, last):
        source, target = row_of(rows, row), row_of(out, row)
        squares = splat(0.0)
        for column in range(0, width, LANES):
            squares = multiply_add(load(source + column), load(source + column), squares)
        factor = 1.0 / math.sqrt(total(squares) / width + epsilon)
        for column in range(0, -(-width // BLOCK) * BLOCK, LANES):
            store(target + column, load(source + column) * factor * load(weight + column))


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


class Quantize(NamedTuple):
    rows: Grid
    blocks: int
    out: Grid


def quantize(job: Pointer, first: int, last: int, _scratch: Pointer) -> None:
    """Round each block to int16. That is as fast to multiply as signed int8, and outliers do it no harm."""
    rows, blocks, out = job[0]
    for row in range(first, last):
        for block in range(blocks):
            source, target = row_of(rows, row) + block * BLOCK, row_of(out, row) + block * QUANTIZED_BLOCK
            left, right = load(source), load(source + LANES)
            peak = max(largest(maximum(magnitude(left), magnitude(right))), 1e-30)
            scale, inverse = peak / _INT16_LIMIT, _INT16_LIMIT / peak
            left, right = nearest_whole(left * inverse), nearest_whole(right * inverse)
            store_int16(target, left)
            store_int16(target + LANES // 2, right)
            # Adding zero times the sum lets a NaN, which integers cannot hold, through to the scale.
            whole = total(left + right)
            target[BLOCK // 2], target[BLOCK // 2 + 1] = scale + 0.0 * whole, scale * whole
