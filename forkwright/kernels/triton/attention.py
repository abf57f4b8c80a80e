"""Paged flash attention with split-KV: one kernel runs the tasks, and another merges their results.

`tasks.py` divides a step into tasks. Scores are in base two.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from forkwright.kernels.interface import ABSENT_PAGE, Attention
from forkwright.kernels.triton.buckets import MIN_LANES, Bucket
from forkwright.kernels.triton.inputs import TASK_FIELDS, AttentionArrays
from forkwright.kernels.triton.launch import launch
from forkwright.kernels.triton.pages import SLOTS, TritonLayerPages, load_entries

_ABSENT = tl.constexpr(ABSENT_PAGE)
_FIELDS = tl.constexpr(TASK_FIELDS)
_NO_SCORE = tl.constexpr(-1e30)
"""The initial maximum. It is finite, so that a fully masked lane does not compute `inf - inf`."""

_BLOCK_BYTES = 2**14
"""Bytes of keys per block, and likewise of values. With pipelining, that fits 64 KB of shared memory."""

_DECODE_STAGES = 5
"""The look-up of pages takes a stage of the pipeline. With fewer, no keys load while others multiply."""

_MERGED_AT_ONCE = 16
"""How many partial results a program loads at a time, or more if they have under 128 dimensions."""

_BASE_TWO = tl.constexpr(math.log2(math.e))


class AttentionParams(NamedTuple):
    heads: tl.constexpr
    scale: tl.constexpr
    window: tl.constexpr
    soft_cap: tl.constexpr
    """Zero disables `window` or `soft_cap`."""
    sees_whole_images: tl.constexpr
    is_part: tl.constexpr
    """Whether to skip `ABSENT_PAGE`."""


class PartialResults(NamedTuple):
    """The attention output and its log-sum-exp, for each head of each row of each task."""

    means: tl.tensor
    log_sums: tl.tensor


def attend(
    queries: Tensor,
    attention: Attention,
    sinks: Tensor | None,
    pages: TritonLayerPages,
    bucket: Bucket,
    step: AttentionArrays,
    log_sums: Tensor | None = None,
) -> Tensor:
    """With `log_sums`, which it fills, this is `Kernels.attend_part`."""
    heads, size, padded_size = attention.heads, pages.head_size.value, pages.padded_size.value
    lanes, division = bucket.tilings[attention.kind]
    count, wanted_tasks = division.most_results(bucket.rows), division.wanted_tasks
    results = PartialResults(
        queries.new_empty(count, heads, size, dtype=torch.float32),
        queries.new_empty(count, heads, dtype=torch.float32),
    )
    scale, soft_cap = (factor * _BASE_TWO.value for factor in (attention.scale, attention.soft_cap or 0))
    config = AttentionParams(
        *map(
            tl.constexpr,
            (
                heads,
                scale,
                attention.window or 0,
                soft_cap,
                attention.sees_whole_images,
                log_sums is not None,
            ),
        )
    )
    fitting = _BLOCK_BYTES // (padded_size * queries.itemsize)
    # Where even the smallest block is too large, only one is loaded at a time.
    block, stages = (min(fitting, 64), None) if fitting >= 16 else (16, 1)
    grid = (pages.kv_heads.value, min(bucket.rows + wanted_tasks, 4 * wanted_tasks))
    # Wide heads need 256 threads for their sums to stay in registers, and AMD's warps have 64.
    warps = 8 if padded_size > 128 and not torch.version.hip else 4
    for index, height in enumerate(lanes):
        own_stages = stages or (_DECODE_STAGES if height == MIN_LANES and not torch.version.hip else None)
        is_tall = height > 64 and not torch.version.hip
        launch(
            _attend,
            grid,
            queries,
            pages,
            step,
            results,
            config,
            index,
            height,
            block,
            warps=8 if is_tall else warps,
            stages=own_stages,
        )

    # A few rows have many results each, and many rows have few.
    depth = _MERGED_AT_ONCE if bucket.rows * heads <= MIN_LANES * pages.kv_heads.value else 2
    out, breadth = torch.empty_like(queries), _MERGED_AT_ONCE // depth * max(128 // padded_size, 1)
    grid = (bucket.rows, triton.cdiv(heads, breadth))
    launch(
        _merge,
        grid,
        results,
        step.first_results,
        sinks,
        out,
        log_sums,
        heads,
        size,
        padded_size,
        depth,
        breadth,
    )
    return out


@triton.jit
def _attend(
    queries: tl.tensor,
    pages: TritonLayerPages,
    step: AttentionArrays,
    results: PartialResults,
    config: AttentionParams,
    tiling: tl.constexpr,
    lanes: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Run the tasks of one tile height for one KV head, whose query heads share a tile.

    A CUDA graph fixes the grid size, so each program loops over tasks.
    """
    group: tl.constexpr = config.heads // pages.kv_heads
    row_indices = tl.arange(0, lanes) // group
    heads = tl.program_id(0) * group + tl.arange(0, lanes) % group
    dimensions = tl.arange(0, pages.padded_size)[None, :]
    first_task, end_task = tl.load(step.task_bounds + tiling), tl.load(step.task_bounds + tiling + 1)
    for number in range(first_task + tl.program_id(1), end_task, tl.num_programs(1)):
        task = step.tasks + number * _FIELDS
        first_row = tl.load(task)
        live = row_indices < tl.load(task + 1)
        inside = live[:, None] & (dimensions < pages.head_size)
        # Padding lanes take the first row's position, so that they do not widen the sliding window.
        rows = tl.load(step.task_rows + first_row + tl.where(live, row_indices, 0))
        indices = rows.to(tl.int64) * config.heads + heads
        tile = tl.load(queries + indices[:, None] * pages.head_size + dimensions, inside, 0.0)
        positions = tl.load(step.positions + rows)
        last_visible = tl.load(step.last_visible + rows) if config.sees_whole_images else positions
        means, log_sums = _attend_range(
            tile, positions, last_visible, task, step.tables, pages, config, block
        )

        indices = (
            tl.load(step.result_indices + first_row + row_indices, live, 0).to(tl.int64) * config.heads
            + heads
        )
        tl.store(results.means + indices[:, None] * pages.head_size + dimensions, means, inside)
        tl.store(results.log_sums + indices, log_sums, live)


@triton.jit
def _attend_range(
    tile: tl.tensor,
    positions: tl.tensor,
    last_visible: tl.tensor,
    task: tl.tensor,
    tables: tl.tensor,
    pages: TritonLayerPages,
    config: AttentionParams,
    block: tl.constexpr,
) -> tl.tensor:
    """Online softmax over one task's KV range. Returns each lane's output and log-sum-exp."""
    table = tl.load(task + 2)
    start = tl.load(task + 3)
    stop = tl.load(task + 4)
    if config.window > 0:
        # Nothing before the window is loaded: its pages may be freed, and hold anything.
        start = tl.maximum(start, tl.min(positions, 0) - config.window + 1)
    maxima = tl.full(positions.shape, _NO_SCORE, tl.float32)
    sums = tl.full(positions.shape, 0.0, tl.float32)
    totals = tl.full(tile.shape, 0.0, tl.float32)
    for first in range(start, stop, block):
        key_positions = first + tl.arange(0, block)
        in_range = key_positions < stop
        page = tl.load(tables + (table + key_positions // SLOTS), in_range, 0)
        if config.is_part:
            in_range &= page != _ABSENT
        entry = tl.program_id(0) * SLOTS + key_positions % SLOTS
        keys = load_entries(pages, page, entry, in_range, tile.dtype)
        values = load_entries(pages, page, entry + pages.kv_heads * SLOTS, in_range, tile.dtype)

        scores = tl.dot(tile, tl.trans(keys), input_precision="ieee") * config.scale
        if config.soft_cap > 0:
            scores = (2 * tl.sigmoid(scores * (2 / config.soft_cap)) - 1) * config.soft_cap
        visible = in_range[None, :] & (key_positions[None, :] <= last_visible[:, None])
        if config.window > 0:
            visible &= key_positions[None, :] > positions[:, None] - config.window
        scores = tl.where(visible, scores, float("-inf"))

        new_maxima = tl.maximum(maxima, tl.max(scores, 1))
        correction = tl.exp2(maxima - new_maxima)
        weights = tl.exp2(scores - new_maxima[:, None])
        sums = sums * correction + tl.sum(weights, 1)
        totals = tl.dot(weights.to(tile.dtype), values, totals * correction[:, None], input_precision="ieee")
        maxima = new_maxima
    sums = tl.where(sums == 0, 1.0, sums)
    return totals / sums[:, None], maxima + tl.log2(sums)


@triton.jit
def _merge(
    results: PartialResults,
    first_results: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    out_log_sums: tl.tensor,
    head_count: tl.constexpr,
    size: tl.constexpr,
    padded_size: tl.constexpr,
    depth: tl.constexpr,
    breadth: tl.constexpr,
) -> None:
    """Merge a row's partial results, `depth` for `breadth` heads at a time. Padding rows get zeros."""
    row = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * breadth + tl.arange(0, breadth)
    dimensions = tl.arange(0, padded_size)
    maxima = tl.full([breadth], _NO_SCORE, tl.float32)
    sums = tl.full([breadth], 0.0, tl.float32)
    totals = tl.full([breadth, padded_size], 0.0, tl.float32)
    if sinks is not None:
        # A sink is one more partial result, whose output is zero.
        sink_scores = tl.load(sinks + heads, heads < head_count, 0.0) * _BASE_TWO
        maxima = tl.maximum(maxima, sink_scores)
        sums = tl.exp2(sink_scores - maxima)
    stop = tl.load(first_results + row + 1)
    for first in range(tl.load(first_results + row), stop, depth):
        numbers = first + tl.arange(0, depth)[:, None]
        live = (numbers < stop) & (heads[None, :] < head_count)
        indices = numbers.to(tl.int64) * head_count + heads[None, :]
        log_sums = tl.load(results.log_sums + indices, live, float("-inf"))
        inside = live[:, :, None] & (dimensions[None, None, :] < size)
        means = tl.load(results.means + indices[:, :, None] * size + dimensions[None, None, :], inside, 0.0)

        new_maxima = tl.maximum(maxima, tl.max(log_sums, 0))
        correction = tl.exp2(maxima - new_maxima)
        weights = tl.exp2(log_sums - new_maxima[None, :])
        sums = sums * correction + tl.sum(weights, 0)
        totals = totals * correction[:, None] + tl.sum(means * weights[:, :, None], 0)
        maxima = new_maxima
    target = out + (row * head_count + heads[:, None]) * size + dimensions[None, :]
    sums = tl.where(sums == 0, 1.0, sums)
    tl.store(target, totals / sums[:, None], (heads[:, None] < head_count) & (dimensions[None, :] < size))
    if out_log_sums is not None:
        tl.store(out_log_sums + row * head_count + heads, maxima + tl.log2(sums), heads < head_count)
