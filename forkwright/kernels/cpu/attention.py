"""Paged causal attention, which reads the KV cache in place.

Each query processes fixed, position-aligned blocks of 64 positions from left to right, with an online
softmax. Adjacent rows that have the same pages in a block process it as one matrix product. Rows arrive
sorted by page table, so this gives both tiled prefill and shared-prefix attention, at every level of a tree
of forks. Sharing a block changes only the height of a tile, never a result.
"""

import math
from typing import NamedTuple

from forkwright.kernels.cpu.attention_tiles import BLOCK_PAGES, SCORE_ROW, score_tile, weigh_tile
from forkwright.kernels.cpu.compiler import compiled, inlined
from forkwright.kernels.cpu.emit import LANES
from forkwright.kernels.cpu.host import TILE_ROWS
from forkwright.kernels.cpu.layouts import PANEL
from forkwright.kernels.cpu.memory import Grid, Pointer, round_up
from forkwright.kernels.cpu.pages import CpuLayerPages, RowInfo, as_floats, page_table
from forkwright.kernels.cpu.rounding import SCALE, TRAILER, round_group
from forkwright.kernels.cpu.rowwise import row_of
from forkwright.kernels.cpu.vectors import (
    LOG2_E,
    Vector,
    any_lane,
    exp2,
    first_lanes,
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
"""Valid page numbers appended to each page table, because the kernel always reads whole blocks."""

NO_SINK = -1e30
"""A score that any real one outweighs completely."""

_GROUP_QUERIES = 96
"""The most queries that are processed as a group, unless a single row has more."""


class Attend(NamedTuple):
    """Arguments of `attend`. A work item is one row of one KV head, and the row varies fastest."""

    queries: Grid
    row_infos: Pointer
    row_count: Pointer
    layer: CpuLayerPages
    group: int
    """The number of query heads per KV head."""
    room: int
    """How many queries the scratch memory holds."""
    scale: float
    window: int
    sees_whole_images: int
    soft_cap: float
    """Zero disables soft-capping."""
    sinks: Pointer
    out: Grid
    skipped_page: int
    """`ABSENT_PAGE` for `attend_part`, and otherwise negative."""
    log_sums: Grid
    """Written only if a page is skipped."""


class _SoftmaxState(NamedTuple):
    """The online softmax's state for a group of queries of one KV head. Scores are in base two."""

    rounded: Grid
    """The queries as integers, in the layout that `score_tile` reads."""
    scales: Pointer
    sums: Grid
    """The weighted sum of the values so far."""
    totals: Grid
    """The softmax's denominator so far, as a partial sum per lane."""
    maxima: Grid
    """The highest score so far, broadcast to every lane. Weights are relative to it."""
    scores: Pointer
    """One tile's scores for one block, which are then overwritten with its softmax weights."""


class _BlockRun(NamedTuple):
    """Adjacent rows, from `row` to `end`, that share the block at position `start`.

    Only the block's first `page_count` pages are visible to them. An `end` of zero means no run.
    """

    row: int
    end: int
    start: int
    pages: Pointer
    page_count: int


def room(group: int) -> int:
    """How many queries the scratch memory must hold, given `group` query heads per KV head."""
    return round_up(max(_GROUP_QUERIES, group), LANES)


def scratch_floats(group: int, padded_size: int) -> int:
    return TILE_ROWS * SCORE_ROW + room(group) * (padded_size // 2 + TRAILER + padded_size + 2 * LANES)


def attend(job: Pointer, first: int, last: int, scratch: Pointer) -> None:
    task: Attend = job[0]
    size, rows = task.layer.padded_size, task.row_count[0]
    rounded = Grid(scratch + TILE_ROWS * SCORE_ROW, task.room)
    scales = row_of(rounded, task.layer.query_format.value_words + SCALE)
    state, stride = row_of(rounded, size // 2 + TRAILER), size + 2 * LANES
    totals, maxima = Grid(state + size, stride), Grid(state + (size + LANES), stride)
    queries = _SoftmaxState(rounded, scales, Grid(state, stride), totals, maxima, scratch)
    while first < last:
        head, row = divmod(first, rows)
        row_infos, count = task.row_infos + row, 1
        most = min(task.room // task.group, last - first, rows - row)
        while count < most and row_infos[count].family == row_infos[0].family:
            count += 1
        _load_queries(task, queries, head, row, count)
        next_pages = page_table(task.row_infos[(row + count) % rows], task.layer)
        _attend_blocks(task, queries, head, row_infos, count, next_pages)
        _write_outputs(task, queries, head, row, count)
        first += count


@compiled
def _load_queries(task: Attend, queries: _SoftmaxState, head: int, row: int, count: int) -> None:
    size = task.layer.padded_size
    for query in range(count * task.group):
        query_head = head * task.group + query % task.group
        source = row_of(task.queries, row + query // task.group) + query_head * size
        sums = row_of(queries.sums, query)
        round_group(source, task.layer.query_format, sums)
        for word in range(task.layer.query_format.group_words):
            row_of(queries.rounded, word)[query] = sums[word]
        queries.scales[query] = queries.scales[query] * task.scale * LOG2_E
        for index in range(0, size, LANES):
            store(sums + index, 0.0)
        # The softmax starts from the sink: the highest score so far, which has a weight of one.
        store(row_of(queries.totals, query), first_lanes(1.0, 1))
        store(row_of(queries.maxima, query), task.sinks[query_head] * LOG2_E)


@compiled
def _write_outputs(task: Attend, queries: _SoftmaxState, head: int, row: int, count: int) -> None:
    size = task.layer.head_size
    for query in range(count * task.group):
        target, query_head = (
            row_of(task.out, row + query // task.group),
            head * task.group + query % task.group,
        )
        sums, inverse = row_of(queries.sums, query), 1.0 / total(load(row_of(queries.totals, query)))
        for index in range(size):
            target[query_head * size + index] = sums[index] * inverse
        if task.skipped_page >= 0:
            log_sum = row_of(queries.maxima, query)[0] - math.log(inverse) * LOG2_E
            row_of(task.log_sums, row + query // task.group)[query_head] = log_sum
        if query_head + 1 == task.layer.kv_heads * task.group:
            for index in range((query_head + 1) * size, task.out.stride):
                target[index] = 0.0


@inlined
def _attend_blocks(
    task: Attend, queries: _SoftmaxState, head: int, row_infos: Pointer, count: int, next_pages: Pointer
) -> None:
    """Attend to every block. Each run is found one step early, so that its pages can be prefetched."""
    min_position = max_position = row_infos[0].position
    for row in range(count):
        min_position = min(min_position, row_infos[row].position)
        max_position = max(max_position, _last_visible(task, row_infos[row]))
    run = _BlockRun(0, 0, max(min_position + 1 - task.window, 0) // SCORE_ROW * SCORE_ROW, next_pages, 0)
    while True:
        next_run = _next_run(task, row_infos, count, max_position, run, next_pages)
        _attend_block(task, queries, head, row_infos, run, next_run.pages)
        if next_run.end == 0:
            return
        run = next_run


@compiled
def _next_run(
    task: Attend, row_infos: Pointer, count: int, max_position: int, run: _BlockRun, next_pages: Pointer
) -> _BlockRun:
    first_row = run.end
    for start in range(run.start, max_position + 1, SCORE_ROW):
        for row in range(first_row, count):
            end, run_max_position = row, 0
            while end < count and _shares_block(task, row_infos + end, row_infos + row, start):
                run_max_position = max(run_max_position, _last_visible(task, row_infos[end]))
                end += 1
            if end > row:
                pages = page_table(row_infos[row], task.layer) + start // PAGE_TOKENS
                return _BlockRun(
                    row, end, start, pages, min(BLOCK_PAGES, (run_max_position - start) // PAGE_TOKENS + 1)
                )
        first_row = 0
    return _BlockRun(0, 0, 0, next_pages, 0)


@compiled
def _last_visible(task: Attend, place: RowInfo) -> int:
    return place.last_visible if task.sees_whole_images else place.position


@compiled
def _shares_block(task: Attend, place: Pointer, first_place: Pointer, start: int) -> bool:
    """Whether a row sees part of the block at `start`, in the same pages as `first_place`."""
    if start > _last_visible(task, place[0]) or place[0].position >= start + SCORE_ROW - 1 + task.window:
        return False
    own = page_table(place[0], task.layer) + start // PAGE_TOKENS
    other = page_table(first_place[0], task.layer) + start // PAGE_TOKENS
    differences = 0
    for index in range(BLOCK_PAGES):
        differences += own[index] != other[index]
    return differences == 0


@inlined
def _attend_block(
    task: Attend, queries: _SoftmaxState, head: int, row_infos: Pointer, run: _BlockRun, ahead: Pointer
) -> None:
    row, end, start, pages, count = run
    layer, size, scores = task.layer, task.layer.padded_size, queries.scores
    scales = _offset(layer.pool, 0, head * layer.head_length)
    keys = _offset(scales, 0, layer.scales_length)
    _prefetch_remainder(layer, scales, ahead, count)
    last, head_in_group = end * task.group, 0
    for top in range(row * task.group, last, TILE_ROWS):
        height = min(TILE_ROWS, last - top)
        for page in range(0, count, 2):
            out = scores + page * PAGE_TOKENS
            score_tile(height, _offset(queries.rounded, 0, top), keys, pages + page, ahead + page, size, out)
        for tile_row in range(height):
            visible = (
                row_infos[row].position - task.window + 1 - start,
                _last_visible(task, row_infos[row]) - start,
            )
            _softmax_block(
                task, queries, top + tile_row, scores + tile_row * SCORE_ROW, scales, pages, visible
            )
            # A counter is much cheaper than a division to find each query's row.
            head_in_group += 1
            if head_in_group == task.group:
                row, head_in_group = row + 1, 0
        for tile_row in range(height):
            weights = scores + tile_row * SCORE_ROW
            round_group(weights, layer.weight_format, weights)
        for strip in range(0, size, PANEL):
            values = _offset(keys, 0, (size + strip) * PAGE_TOKENS)
            weigh_tile(height, scores, values, pages, ahead, count, _offset(queries.sums, top, strip))


@compiled
def _prefetch_remainder(layer: CpuLayerPages, heads: Grid, pages: Pointer, count: int) -> None:
    """Prefetch what the tiles do not: the scales, and all of the pages from `count` on."""
    for page in range(BLOCK_PAGES):
        for index in range(0, layer.scales_length if page < count else layer.head_length, 2 * LANES):
            prefetch(row_of(heads, pages[page]) + index)


@compiled
def _softmax_block(
    task: Attend,
    queries: _SoftmaxState,
    query: int,
    scores: Pointer,
    scales: Grid,
    pages: Pointer,
    visible: tuple[int, int],
) -> None:
    """Do one block's step of the online softmax for one query, in place.

    The scores become softmax weights times the values' scales. `visible` has the first and the last
    position that the query sees, counted from the block's start.
    """
    partial = visible[0] > 0 or visible[1] < SCORE_ROW - 1 or task.skipped_page >= 0
    highest, factor = splat(-math.inf), splat(queries.scales[query])
    for page in range(BLOCK_PAGES):
        score = load(scores + page * PAGE_TOKENS) * load(as_floats(row_of(scales, pages[page]))) * factor
        if task.soft_cap:
            cap = task.soft_cap * LOG2_E
            score = sigmoid(score * (2.0 / cap)) * (2.0 * cap) - cap
        if partial:
            score = where(_visible_lanes(visible, page, pages[page] == task.skipped_page), score, -math.inf)
        store(scores + page * PAGE_TOKENS, score)
        highest = maximum(score, highest)
    if any_lane(highest > load(row_of(queries.maxima, query))):
        _rescale(queries, query, largest(highest), task.layer.padded_size)
    maximum_score, totals = load(row_of(queries.maxima, query)), load(row_of(queries.totals, query))
    for page in range(BLOCK_PAGES):
        weights = exp2(load(scores + page * PAGE_TOKENS) - maximum_score)
        totals += weights
        weights = weights * load(as_floats(row_of(scales, pages[page])) + PAGE_TOKENS)
        if partial:
            weights = where(_visible_lanes(visible, page, pages[page] == task.skipped_page), weights, 0.0)
        store(scores + page * PAGE_TOKENS, weights)
    store(row_of(queries.totals, query), totals)


@compiled
def _visible_lanes(visible: tuple[int, int], page: int, is_skipped: bool) -> Vector:
    first, last = visible[0] - page * PAGE_TOKENS, -1 if is_skipped else visible[1] - page * PAGE_TOKENS
    return (lane_numbers() <= last) & (lane_numbers() > first - 1)


@compiled
def _rescale(queries: _SoftmaxState, query: int, maximum_score: float, size: int) -> None:
    sums, totals, maxima = (
        row_of(queries.sums, query),
        row_of(queries.totals, query),
        row_of(queries.maxima, query),
    )
    correction = exp2(load(maxima) - maximum_score)
    store(maxima, maximum_score)
    store(totals, load(totals) * correction)
    for index in range(0, size, LANES):
        store(sums + index, load(sums + index) * correction)


@compiled
def _offset(grid: Grid, row: int, column: int) -> Grid:
    return Grid(grid.start + (row * grid.stride + column), grid.stride)
