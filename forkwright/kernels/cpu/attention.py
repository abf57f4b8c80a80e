"""Causal attention that reads pages in place.

Every query folds in fixed, position-aligned blocks from left to right, with a running softmax. Neighbouring rows
whose pages agree in a block take that block together, as one matrix product. Rows arrive sorted by their page
tables, so this one rule gives blocked prefill, and shared-prefix attention at every level of a tree of forks.
Who shares a block changes only the height of the tile, and so never a result.
"""

import math
from typing import NamedTuple

from forkwright.kernels.cpu.compiler import compiled
from forkwright.kernels.cpu.emit import LANES
from forkwright.kernels.cpu.host import TILE_ROWS
from forkwright.kernels.cpu.layouts import PANEL
from forkwright.kernels.cpu.memory import Grid, Pointer
from forkwright.kernels.cpu.pages import LayerPages, as_floats
from forkwright.kernels.cpu.rowwise import row_of
from forkwright.kernels.cpu.tiles import score_tile, weigh_tile
from forkwright.kernels.cpu.vectors import (
    LOG2_E,
    Vector,
    any_lane,
    exp2,
    lane_numbers,
    largest,
    load,
    maximum,
    sigmoid,
    splat,
    store,
    total,
    where,
)
from forkwright.protocol.step import PAGE_TOKENS

_BLOCK_PAGES = 4
_BLOCK_TOKENS = _BLOCK_PAGES * PAGE_TOKENS

TABLE_PADDING = 2 * _BLOCK_PAGES
"""A page table ends with this many valid page numbers, since reads go to a block's end and prefetches beyond."""

_TOGETHER = 96
"""The most queries that go through the blocks together."""


class Attend(NamedTuple):
    """A unit is one row of one KV head. Units run through the rows first."""

    queries: Grid
    places: Pointer
    row_count: Pointer
    layer: LayerPages
    group: int
    """The query heads for each KV head."""
    scale: float
    window: int
    soft_cap: float
    """Zero for none."""
    out: Grid


class _Queries(NamedTuple):
    """The running state of some queries of one KV head. Scores are in powers of two."""

    scaled: Grid
    sums: Grid
    totals: Grid
    """The sum of the weights, lane by lane."""
    peaks: Grid
    """The highest score so far, in every lane. Weights are relative to it."""
    scores: Grid
    """One tile's scores for one block, and then its weights."""


def scratch_floats(group: int, padded_size: int) -> int:
    return TILE_ROWS * _BLOCK_TOKENS + max(_TOGETHER, group) * 2 * (padded_size + LANES)


def attend(job: Pointer, first: int, last: int, scratch: Pointer) -> None:
    task: Attend = job[0]
    size, rows = task.layer.padded_size, task.row_count[0]
    state, stride = scratch + TILE_ROWS * _BLOCK_TOKENS, 2 * (size + LANES)
    queries = _Queries(
        Grid(state, stride),
        Grid(state + size, stride),
        Grid(state + 2 * size, stride),
        Grid(state + (2 * size + LANES), stride),
        Grid(scratch, _BLOCK_TOKENS),
    )
    while first < last:
        head, row = divmod(first, rows)
        places, count = task.places + row, 1
        most = min(_TOGETHER // task.group, last - first, rows - row)
        while count < most and places[count].pages[0] == places[0].pages[0]:
            count += 1
        _begin(task, queries, head, row, count)
        _fold_blocks(task, queries, head, places, count)
        _end(task, queries, head, row, count)
        first += count


@compiled
def _begin(task: Attend, queries: _Queries, head: int, row: int, count: int) -> None:
    size = task.layer.padded_size
    for query in range(count * task.group):
        source = (
            row_of(task.queries, row + query // task.group) + (head * task.group + query % task.group) * size
        )
        for index in range(0, size, LANES):
            store(row_of(queries.scaled, query) + index, load(source + index) * (task.scale * LOG2_E))
            store(row_of(queries.sums, query) + index, 0.0)
        store(row_of(queries.totals, query), 0.0)
        store(row_of(queries.peaks, query), -1e30)


@compiled
def _end(task: Attend, queries: _Queries, head: int, row: int, count: int) -> None:
    size = task.layer.head_size
    for query in range(count * task.group):
        target, own = row_of(task.out, row + query // task.group), head * task.group + query % task.group
        sums, inverse = row_of(queries.sums, query), 1.0 / total(load(row_of(queries.totals, query)))
        for index in range(size):
            target[own * size + index] = sums[index] * inverse
        if own + 1 == task.layer.kv_heads * task.group:
            for index in range((own + 1) * size, task.out.stride):
                target[index] = 0.0


@compiled
def _fold_blocks(task: Attend, queries: _Queries, head: int, places: Pointer, count: int) -> None:
    furthest = 0
    for row in range(count):
        furthest = max(furthest, places[row].position)
    for start in range(0, furthest + 1, _BLOCK_TOKENS):
        row = 0
        while row < count:
            end, reach = row, 0
            while end < count and _takes_block(task, places + end, places + row, start):
                reach = max(reach, places[end].position)
                end += 1
            if end > row:
                pages = min(_BLOCK_PAGES, (reach - start) // PAGE_TOKENS + 1)
                _fold_block(task, queries, head, places, row, end, start, pages)
            row = max(end, row + 1)


@compiled
def _takes_block(task: Attend, place: Pointer, leader: Pointer, start: int) -> bool:
    """Whether a row sees some of the block at `start`, and has it in the same pages as `leader`."""
    if not start <= place[0].position < start + _BLOCK_TOKENS - 1 + task.window:
        return False
    own, other = place[0].pages + start // PAGE_TOKENS, leader[0].pages + start // PAGE_TOKENS
    differences = 0
    for index in range(_BLOCK_PAGES):
        differences += own[index] != other[index]
    return differences == 0


@compiled
def _fold_block(
    task: Attend, queries: _Queries, head: int, places: Pointer, row: int, end: int, start: int, count: int
) -> None:
    layer, pages = task.layer, places[row].pages + start // PAGE_TOKENS
    size = layer.padded_size
    scales = _from(layer.pool, 0, head * layer.head_length)
    keys = _from(scales, 0, layer.scales_length)
    last, member = end * task.group, 0
    for top in range(row * task.group, last, TILE_ROWS):
        height = min(TILE_ROWS, last - top)
        for page in range(0, count, 2):
            scores = _from(queries.scores, 0, page * PAGE_TOKENS)
            score_tile(height, _from(queries.scaled, top, 0), keys, pages + page, size, scores)
        for line in range(height):
            age = places[row].position - start
            _soften(task, queries, top + line, row_of(queries.scores, line), scales, pages, count, age)
            # Counting along is much cheaper than dividing to find each query's row.
            member += 1
            if member == task.group:
                row, member = row + 1, 0
        for strip in range(0, size, PANEL):
            values, ahead = _from(keys, 0, (size + strip) * PAGE_TOKENS), _from(keys, 0, strip * PAGE_TOKENS)
            weigh_tile(height, queries.scores, values, pages, count, _from(queries.sums, top, strip), ahead)


@compiled
def _soften(
    task: Attend,
    queries: _Queries,
    query: int,
    scores: Pointer,
    scales: Grid,
    pages: Pointer,
    count: int,
    age: int,
) -> None:
    """Turn a query's scores into the weights of the values' integers. It stands `age` past the block's start."""
    partial = age < _BLOCK_TOKENS - 1 or age >= task.window
    highest = splat(-math.inf)
    for page in range(count):
        score = load(scores + page * PAGE_TOKENS) * load(as_floats(row_of(scales, pages[page])))
        if task.soft_cap:
            cap = task.soft_cap * LOG2_E
            score = sigmoid(score * (2.0 / cap)) * (2.0 * cap) - cap
        if partial:
            score = where(_visible(task, age, page), score, -math.inf)
        store(scores + page * PAGE_TOKENS, score)
        highest = maximum(score, highest)
    if any_lane(highest > load(row_of(queries.peaks, query))):
        _raise_peak(queries, query, largest(highest), task.layer.padded_size)
    peak, totals = load(row_of(queries.peaks, query)), load(row_of(queries.totals, query))
    for page in range(count):
        weights = exp2(load(scores + page * PAGE_TOKENS) - peak)
        totals += weights
        weights = weights * load(as_floats(row_of(scales, pages[page])) + PAGE_TOKENS)
        if partial:
            weights = where(_visible(task, age, page), weights, 0.0)
        store(scores + page * PAGE_TOKENS, weights)
    store(row_of(queries.totals, query), totals)


@compiled
def _visible(task: Attend, age: int, page: int) -> Vector:
    own = age - page * PAGE_TOKENS
    return (lane_numbers() <= own) & (lane_numbers() > own - task.window)


@compiled
def _raise_peak(queries: _Queries, query: int, peak: float, size: int) -> None:
    sums, totals, peaks = (
        row_of(queries.sums, query),
        row_of(queries.totals, query),
        row_of(queries.peaks, query),
    )
    shrink = exp2(load(peaks) - peak)
    store(peaks, peak)
    store(totals, load(totals) * shrink)
    for index in range(0, size, LANES):
        store(sums + index, load(sums + index) * shrink)


@compiled
def _from(grid: Grid, row: int, column: int) -> Grid:
    return Grid(grid.start + (row * grid.stride + column), grid.stride)
