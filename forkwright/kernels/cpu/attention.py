"""Causal attention that reads pages in place.

Every query folds in fixed, position-aligned blocks from left to right, with a running softmax. Neighbouring
rows whose pages agree in a block take that block together, as one matrix product. Rows arrive sorted by their
page tables, so this one rule gives blocked prefill, and shared-prefix attention at every level of a tree of
forks. Who shares a block changes only the height of the tile, and so never a result.
"""

import math
from typing import NamedTuple

from forkwright.kernels.cpu.compiler import compiled, inlined
from forkwright.kernels.cpu.emit import LANES
from forkwright.kernels.cpu.host import TILE_ROWS
from forkwright.kernels.cpu.layouts import PANEL
from forkwright.kernels.cpu.memory import Grid, Pointer, round_up
from forkwright.kernels.cpu.pages import CpuLayerPages, as_floats
from forkwright.kernels.cpu.rowwise import round_to_int16, row_of
from forkwright.kernels.cpu.tiles import BLOCK_PAGES, SCORE_ROW, score_tile, weigh_tile
from forkwright.kernels.cpu.vectors import (
    LOG2_E,
    Vector,
    any_lane,
    exp2,
    lane_numbers,
    largest,
    load,
    maximum,
    prefetch,
    sigmoid,
    splat,
    store,
    total,
    where,
)
from forkwright.protocol.step import PAGE_TOKENS

TABLE_PADDING = BLOCK_PAGES
"""A page table ends with this many valid page numbers, since reads go to a block's end."""

_TOGETHER = 96
"""The most queries that go through the blocks together, unless one row has more."""


class Attend(NamedTuple):
    """A unit is one row of one KV head. Units run through the rows first."""

    queries: Grid
    places: Pointer
    row_count: Pointer
    layer: CpuLayerPages
    group: int
    """The query heads for each KV head."""
    room: int
    """For how many queries the scratch memory is laid out."""
    scale: float
    window: int
    soft_cap: float
    """Zero for none."""
    out: Grid


class _Queries(NamedTuple):
    """The running state of some queries of one KV head. Scores are in powers of two."""

    pairs: Grid
    """The rounded queries, as `score_tile` takes them."""
    scales: Pointer
    sums: Grid
    totals: Grid
    """The sum of the weights, lane by lane."""
    peaks: Grid
    """The highest score so far, in every lane. Weights are relative to it."""
    scores: Pointer
    """One tile's scores for one block, and then its weights."""


class _Visit(NamedTuple):
    """The rows from `row` to `end` take the block at position `start`, or the first of its pages."""

    row: int
    end: int
    start: int
    pages: Pointer
    page_count: int


def room(group: int) -> int:
    return round_up(max(_TOGETHER, group), LANES)


def scratch_floats(group: int, padded_size: int) -> int:
    return TILE_ROWS * SCORE_ROW + room(group) * (padded_size // 2 + 1 + padded_size + 2 * LANES)


def attend(job: Pointer, first: int, last: int, scratch: Pointer) -> None:
    task: Attend = job[0]
    size, rows = task.layer.padded_size, task.row_count[0]
    pairs = Grid(scratch + TILE_ROWS * SCORE_ROW, task.room)
    scales = row_of(pairs, size // 2)
    state, stride = scales + task.room, size + 2 * LANES
    totals, peaks = Grid(state + size, stride), Grid(state + (size + LANES), stride)
    queries = _Queries(pairs, scales, Grid(state, stride), totals, peaks, scratch)
    while first < last:
        head, row = divmod(first, rows)
        places, count = task.places + row, 1
        most = min(task.room // task.group, last - first, rows - row)
        while count < most and places[count].family == places[0].family:
            count += 1
        _begin(task, queries, head, row, count)
        _fold_blocks(task, queries, head, places, count, task.places[(row + count) % rows].pages)
        _end(task, queries, head, row, count)
        first += count


@compiled
def _begin(task: Attend, queries: _Queries, head: int, row: int, count: int) -> None:
    size = task.layer.padded_size
    for query in range(count * task.group):
        source = (
            row_of(task.queries, row + query // task.group) + (head * task.group + query % task.group) * size
        )
        sums = row_of(queries.sums, query)
        queries.scales[query] = round_to_int16(source, size, sums) * task.scale * LOG2_E
        for pair in range(size // 2):
            row_of(queries.pairs, pair)[query] = sums[pair]
        for index in range(0, size, LANES):
            store(sums + index, 0.0)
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


@inlined
def _fold_blocks(
    task: Attend, queries: _Queries, head: int, places: Pointer, count: int, afterwards: Pointer
) -> None:
    """Each visit is found one ahead of its turn, so that the one before can prefetch its pages."""
    furthest = 0
    for row in range(count):
        furthest = max(furthest, places[row].position)
    visit = _Visit(0, 0, 0, afterwards, 0)
    while True:
        following = _next_visit(task, places, count, furthest, visit, afterwards)
        _fold_block(task, queries, head, places, visit, following.pages)
        if following.end == 0:
            return
        visit = following


@compiled
def _next_visit(
    task: Attend, places: Pointer, count: int, furthest: int, visit: _Visit, afterwards: Pointer
) -> _Visit:
    first_row = visit.end
    for start in range(visit.start, furthest + 1, SCORE_ROW):
        for row in range(first_row, count):
            end, reach = row, 0
            while end < count and _takes_block(task, places + end, places + row, start):
                reach = max(reach, places[end].position)
                end += 1
            if end > row:
                pages = places[row].pages + start // PAGE_TOKENS
                return _Visit(row, end, start, pages, min(BLOCK_PAGES, (reach - start) // PAGE_TOKENS + 1))
        first_row = 0
    return _Visit(0, 0, 0, afterwards, 0)


@compiled
def _takes_block(task: Attend, place: Pointer, leader: Pointer, start: int) -> bool:
    """Whether a row sees some of the block at `start`, and has it in the same pages as `leader`."""
    if not start <= place[0].position < start + SCORE_ROW - 1 + task.window:
        return False
    own, other = place[0].pages + start // PAGE_TOKENS, leader[0].pages + start // PAGE_TOKENS
    differences = 0
    for index in range(BLOCK_PAGES):
        differences += own[index] != other[index]
    return differences == 0


@inlined
def _fold_block(
    task: Attend, queries: _Queries, head: int, places: Pointer, visit: _Visit, ahead: Pointer
) -> None:
    row, end, start, pages, count = visit
    layer, size, scores = task.layer, task.layer.padded_size, queries.scores
    scales = _from(layer.pool, 0, head * layer.head_length)
    keys = _from(scales, 0, layer.scales_length)
    _prefetch_the_rest(layer, scales, ahead, count)
    last, member = end * task.group, 0
    for top in range(row * task.group, last, TILE_ROWS):
        height = min(TILE_ROWS, last - top)
        for page in range(0, count, 2):
            out = scores + page * PAGE_TOKENS
            score_tile(height, _from(queries.pairs, 0, top), keys, pages + page, ahead + page, size, out)
        for line in range(height):
            age = places[row].position - start
            _soften(task, queries, top + line, scores + line * SCORE_ROW, scales, pages, age)
            # Counting along is much cheaper than dividing to find each query's row.
            member += 1
            if member == task.group:
                row, member = row + 1, 0
        for line in range(height):
            weights = scores + line * SCORE_ROW
            weights[SCORE_ROW // 2] = round_to_int16(weights, SCORE_ROW, weights)
        for strip in range(0, size, PANEL):
            values = _from(keys, 0, (size + strip) * PAGE_TOKENS)
            weigh_tile(height, scores, values, pages, ahead, count, _from(queries.sums, top, strip))


@compiled
def _prefetch_the_rest(layer: CpuLayerPages, heads: Grid, pages: Pointer, count: int) -> None:
    """The tiles prefetch keys and values, but no scales, and only of as many pages as they read."""
    for page in range(BLOCK_PAGES):
        for index in range(0, layer.scales_length if page < count else layer.head_length, 2 * LANES):
            prefetch(row_of(heads, pages[page]) + index)


@compiled
def _soften(
    task: Attend, queries: _Queries, query: int, scores: Pointer, scales: Grid, pages: Pointer, age: int
) -> None:
    """From scores to the weights of the values' integers. The query stands `age` past the block's start."""
    partial = age < SCORE_ROW - 1 or age >= task.window
    highest, factor = splat(-math.inf), splat(queries.scales[query])
    for page in range(BLOCK_PAGES):
        score = load(scores + page * PAGE_TOKENS) * load(as_floats(row_of(scales, pages[page]))) * factor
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
    for page in range(BLOCK_PAGES):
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
