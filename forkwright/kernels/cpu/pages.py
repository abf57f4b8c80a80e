"""The CPU's KV pools, and the kernels that write to them: page copies, and RoPE with the KV store.

A page holds all layers contiguously, so the pool takes memory only as pages are used. Within a page, each
head of each layer has 16 key scales, 16 value scales, its keys by lanes of dimensions, and its values in
strips of 32 dimensions, each by lanes of slots. A lane holds two int16 or four bytes, so that attention can
multiply by both without repacking.

Keys and values are integers, with a scale for each slot of each head. In 16 bits that is as precise as
float16 and cannot overflow. An unwritten slot always holds finite numbers, which a zero weight cancels.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from forkwright.kernels.cpu.attention_tiles import CACHE_LAYOUTS, SCORE_ROW
from forkwright.kernels.cpu.compiler import FLOATS, compiled, primitive
from forkwright.kernels.cpu.emit import F32, LANES, Builder, Value
from forkwright.kernels.cpu.layouts import PANEL
from forkwright.kernels.cpu.memory import Grid, Pointer, reserve_pages, round_up
from forkwright.kernels.cpu.rounding import INT16, RowFormat, largest_int8_for
from forkwright.kernels.cpu.rowwise import row_of
from forkwright.kernels.cpu.vectors import (
    largest,
    load,
    magnitude,
    maximum,
    multiply_add,
    nearest_whole,
    splat,
    store,
    total,
)
from forkwright.kernels.interface import CacheShape, QueryScaling
from forkwright.kernels.number_formats import INT16_WEIGHT_LENGTH
from forkwright.protocol.step import PAGE_TOKENS, CacheKind

_WINDOW = int(CacheKind.WINDOW)
_SCALE_BYTES = 2 * PAGE_TOKENS * 4

_LARGEST_VALUE = float(int(INT16_WEIGHT_LENGTH / math.sqrt(SCORE_ROW)))
"""The largest stored value. It keeps one dimension's norm over a block within `INT16_WEIGHT_LENGTH`."""


class RowInfo(NamedTuple):
    """One row of a step: its token, its position and its sequence's page tables."""

    token: int
    position: int
    pages: Pointer
    window_pages: Pointer
    family: int
    """Adjacent rows with an equal `family` may share a prefix, so attention processes them as a group."""
    last_visible: int
    """As `Chunk.last_visible`."""


class CpuLayerPages(NamedTuple):
    """A view of one layer in every page. Lengths count elements of the pool's integer type."""

    pool: Grid
    kind: int
    kv_heads: int
    head_size: int
    padded_size: int
    scales_length: int
    head_length: int
    lane_inputs: int
    largest_integer: float
    zero: float
    """What is added to each integer as it is stored."""
    query_format: RowFormat
    weight_format: RowFormat


class CpuPagePool:
    def __init__(self, kind: CacheKind, shape: CacheShape, bits: int, rounds_to_int8: bool) -> None:
        self.kind = kind
        self.shape = shape
        self.padded_size = round_up(shape.head_size, PANEL)
        self._dtype = np.dtype(np.uint8 if bits == 8 else np.int16)
        self._layout = CACHE_LAYOUTS[bits]
        self._largest_int8 = largest_int8_for(self._layout) if rounds_to_int8 else INT16
        self._scales_length = _SCALE_BYTES // self._dtype.itemsize
        self._head_length = self._scales_length + 2 * PAGE_TOKENS * self.padded_size
        self.page_bytes = shape.layers * shape.kv_heads * self._head_length * self._dtype.itemsize
        self.memory = reserve_pages(0, self.page_bytes)

    def allocate(self, page_count: int) -> None:
        self.memory = reserve_pages(page_count, self.page_bytes)

    def whole_pages(self) -> Grid:
        return Grid(Pointer(self.memory.reshape(-1).view(np.float32)), self.page_bytes // 4)

    def layer(self, index: int) -> CpuLayerPages:
        start = self.memory.reshape(-1).view(self._dtype)[index * self.shape.kv_heads * self._head_length :]
        return CpuLayerPages(
            pool=Grid(Pointer(start, str(self._largest_int8)), self.page_bytes // self._dtype.itemsize),
            kind=int(self.kind),
            kv_heads=self.shape.kv_heads,
            head_size=self.shape.head_size,
            padded_size=self.padded_size,
            scales_length=self._scales_length,
            head_length=self._head_length,
            lane_inputs=self._layout.codes.lane_inputs,
            largest_integer=float(self._layout.codes.largest // 2),
            zero=float(self._layout.zero),
            query_format=RowFormat.of(replace(self._layout, group=self.padded_size), self._largest_int8),
            weight_format=RowFormat.of(replace(self._layout, group=SCORE_ROW), self._largest_int8),
        )


@compiled
def page_table(place: RowInfo, layer: CpuLayerPages) -> Pointer:
    return place.window_pages if layer.kind == _WINDOW else place.pages


@primitive(FLOATS, None)
def as_floats(builder: Builder, pointer: Value) -> Value:
    return builder.bitcast(pointer, F32.as_pointer())


class PageCopies(NamedTuple):
    """Arguments of `copy_pages`. A work item is a (source, destination) pair."""

    pool: Grid
    pairs: Pointer


def copy_pages(job: Pointer, first: int, last: int, _scratch: Pointer) -> None:
    pool, pairs = job[0]
    for index in range(first, last):
        source, destination = row_of(pool, pairs[index][0]), row_of(pool, pairs[index][1])
        for column in range(0, pool.stride, LANES):
            store(destination + column, load(source + column))


class RotateAndStore(NamedTuple):
    """Arguments of `rotate_and_store`. A work item is a row. In `queries`, each head is padded."""

    projected: Grid
    cos_sin: Grid
    pairs: int
    row_infos: Pointer
    heads: int
    layer: CpuLayerPages
    stores: int
    query_scaling: QueryScaling
    queries: Grid


def rotate_and_store(job: Pointer, first: int, last: int, scratch: Pointer) -> None:
    projected, cos_sin, pairs, row_infos, heads, layer, stores, query_scaling, queries = job[0]
    size, padded = layer.head_size, layer.padded_size
    for row in range(first, last):
        source, angles, place = row_of(projected, row), row_of(cos_sin, row), row_infos[row]
        for head in range(heads):
            _rotate(source + head * size, angles, pairs, layer, row_of(queries, row) + head * padded)
        if query_scaling.beta:
            _scale_queries(row_of(queries, row), heads * padded, place.position, query_scaling)
        page_index, slot = divmod(place.position, PAGE_TOKENS)
        page = row_of(layer.pool, page_table(place, layer)[page_index])
        for head in range(layer.kv_heads if stores else 0):
            key, value = source + (heads + head) * size, source + (heads + layer.kv_heads + head) * size
            _rotate(key, angles, pairs, layer, scratch)
            for index in range(padded):
                scratch[padded + index] = value[index] if index < size else 0.0
            _store_head(scratch, scratch + padded, layer, page + head * layer.head_length, slot)


@compiled
def _scale_queries(queries: Pointer, width: int, position: int, scaling: QueryScaling) -> None:
    factor = 1.0 + scaling.beta * math.log1p(position // scaling.interval)
    for index in range(0, width, LANES):
        store(queries + index, load(queries + index) * factor)


@compiled
def _rotate(source: Pointer, angles: Pointer, half: int, layer: CpuLayerPages, target: Pointer) -> None:
    whole = half - half % LANES
    for index in range(0, whole, LANES):
        first, second = load(source + index), load(source + (half + index))
        cosine, sine = load(angles + index), load(angles + (half + index))
        store(target + index, first * cosine - second * sine)
        store(target + (half + index), second * cosine + first * sine)
    for index in range(whole, half):
        target[index] = source[index] * angles[index] - source[half + index] * angles[half + index]
        target[half + index] = source[half + index] * angles[index] + source[index] * angles[half + index]
    for index in range(2 * half, layer.padded_size):
        target[index] = source[index] if index < layer.head_size else 0.0


@compiled
def _store_head(key: Pointer, value: Pointer, layer: CpuLayerPages, head: Pointer, slot: int) -> None:
    size = layer.padded_size
    as_floats(head)[slot] = _quantize_in_place(key, size, layer.largest_integer, INT16_WEIGHT_LENGTH)
    limit = min(layer.largest_integer, _LARGEST_VALUE)
    as_floats(head)[PAGE_TOKENS + slot] = _quantize_in_place(value, size, limit, math.inf)
    width = layer.lane_inputs
    keys = head + (layer.scales_length + width * slot)
    for part in range(width):
        for index in range(0, size, width):
            keys[index * PAGE_TOKENS + part] = key[index + part] + layer.zero
    place = slot & (width - 1)
    values = head + (layer.scales_length + PAGE_TOKENS * size + (slot - place) * PANEL + place)
    for strip in range(0, size, PANEL):
        for index in range(PANEL):
            values[strip * PAGE_TOKENS + width * index] = value[strip + index] + layer.zero


@compiled
def _quantize_in_place(head: Pointer, size: int, max_element: float, max_norm: float) -> float:
    """Round a head to integers as large as the limits allow. Returns the scale: NaN if any element is."""
    maxima, squares = splat(1e-20), splat(0.0)
    for index in range(0, size, LANES):
        maxima = maximum(magnitude(load(head + index)), maxima)
        squares = multiply_add(load(head + index), load(head + index), squares)
    norm = math.sqrt(total(squares))
    scale: float = max(largest(maxima) / max_element, norm / max_norm) + 0.0 * norm
    for index in range(0, size, LANES):
        store(head + index, maximum(nearest_whole(load(head + index) * (1.0 / scale)), -max_element))
    return scale
