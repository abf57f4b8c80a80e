"""Paged flash attention over the step's tasks, and the merge of their results. Scores are in base two."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from forkwright.kernels.interface import Attention
from forkwright.kernels.triton.inputs import TASK_FIELDS, Bucket, Sections
from forkwright.kernels.triton.launch import launch
from forkwright.kernels.triton.pages import SLOTS, TritonLayerPages, load_entries

_FIELDS = tl.constexpr(TASK_FIELDS)
_NO_SCORE = tl.constexpr(-1e30)
"""Finite, so that a lane which has seen nothing yet subtracts no infinity from another."""

_BLOCK_BYTES = 2**14
"""Of keys, and again of values. With the blocks in flight, that fits the smallest shared memory: 64 KB."""

_MERGED_AT_ONCE = 16


class AttentionParams(NamedTuple):
    heads: tl.constexpr
    scale: tl.constexpr
    window: tl.constexpr
    soft_cap: tl.constexpr
    """Zero turns off the window or the cap."""


class Results(NamedTuple):
    """For each head of each row of each task."""

    means: tl.tensor
    log_sums: tl.tensor


def attend(
    queries: Tensor, attention: Attention, pages: TritonLayerPages, bucket: Bucket, step: Sections
) -> Tensor:
    heads, size, padded_size = attention.heads, pages.head_size.value, pages.padded_size.value
    count, wanted_tasks = bucket.division.most_results(bucket.rows), bucket.division.wanted_tasks
    results = Results(
        queries.new_empty(count, heads, size, dtype=torch.float32),
        queries.new_empty(count, heads, dtype=torch.float32),
    )
    base_two = math.log2(math.e)
    settings = (
        heads,
        attention.scale * base_two,
        attention.window or 0,
        (attention.soft_cap or 0) * base_two,
    )
    block = min(max(_BLOCK_BYTES // (padded_size * queries.itemsize), 16), 64)
    launch(
        _attend,
        (pages.kv_heads.value, min(bucket.rows, 3 * wanted_tasks) + wanted_tasks),
        queries,
        pages,
        step,
        results,
        AttentionParams(*map(tl.constexpr, settings)),
        bucket.lanes,
        block,
        # Wide heads need 256 threads for their sums to stay in registers, and AMD's warps have 64.
        warps=8 if padded_size > 128 and not torch.version.hip else 4,
    )
    # A few rows have many results each, and many rows have few.
    depth = _MERGED_AT_ONCE if bucket.lanes == 16 else 2
    out, breadth = torch.empty_like(queries), _MERGED_AT_ONCE // depth
    launch(
        _merge,
        (bucket.rows, triton.cdiv(heads, breadth)),
        results,
        step.first_results,
        out,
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
    step: Sections,
    results: Results,
    scoring: AttentionParams,
    lanes: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """All the heads that share a KV head are lanes of one tile. A graph fixes the grid, so programs loop."""
    group: tl.constexpr = scoring.heads // pages.kv_heads
    readers = tl.arange(0, lanes) // group
    heads = tl.program_id(0) * group + tl.arange(0, lanes) % group
    dimensions = tl.arange(0, pages.padded_size)[None, :]
    for number in range(tl.program_id(1), tl.load(step.task_count), tl.num_programs(1)):
        task = step.tasks + number * _FIELDS
        first_reader = tl.load(task)
        live = readers < tl.load(task + 1)
        inside = live[:, None] & (dimensions < pages.head_size)
        # Spare lanes stand where the first row does, so that they do not widen the window.
        rows = tl.load(step.reader_rows + first_reader + tl.where(live, readers, 0))
        lines = rows.to(tl.int64) * scoring.heads + heads
        tile = tl.load(queries + lines[:, None] * pages.head_size + dimensions, inside, 0.0)
        means, log_sums = _sweep(
            tile, tl.load(step.positions + rows), task, step.tables, pages, scoring, block
        )

        lines = (
            tl.load(step.reader_results + first_reader + readers, live, 0).to(tl.int64) * scoring.heads
            + heads
        )
        tl.store(results.means + lines[:, None] * pages.head_size + dimensions, means, inside)
        tl.store(results.log_sums + lines, log_sums, live)


@triton.jit
def _sweep(
    tile: tl.tensor,
    positions: tl.tensor,
    task: tl.tensor,
    tables: tl.tensor,
    pages: TritonLayerPages,
    scoring: AttentionParams,
    block: tl.constexpr,
) -> tl.tensor:
    """The softmax-weighted mean of the task's values for each lane, and the logarithm of the weights' sum."""
    table = tl.load(task + 2)
    start = tl.load(task + 3)
    stop = tl.load(task + 4)
    if scoring.window > 0:
        start = tl.maximum(start, tl.min(positions, 0) - scoring.window + 1)
    peaks = tl.full(positions.shape, _NO_SCORE, tl.float32)
    sums = tl.full(positions.shape, 0.0, tl.float32)
    totals = tl.full(tile.shape, 0.0, tl.float32)
    for first in range(start, stop, block):
        places = first + tl.arange(0, block)
        wanted = places < stop
        page = tl.load(tables + (table + places // SLOTS), wanted, 0)
        line = tl.program_id(0) * SLOTS + places % SLOTS
        keys = load_entries(pages, page, line, wanted, tile.dtype)
        values = load_entries(pages, page, line + pages.kv_heads * SLOTS, wanted, tile.dtype)

        scores = tl.dot(tile, tl.trans(keys), input_precision="ieee") * scoring.scale
        if scoring.soft_cap > 0:
            scores = (2 * tl.sigmoid(scores * (2 / scoring.soft_cap)) - 1) * scoring.soft_cap
        visible = wanted[None, :] & (places[None, :] <= positions[:, None])
        if scoring.window > 0:
            visible &= places[None, :] > positions[:, None] - scoring.window
        scores = tl.where(visible, scores, float("-inf"))

        new_peaks = tl.maximum(peaks, tl.max(scores, 1))
        fading = tl.exp2(peaks - new_peaks)
        weights = tl.exp2(scores - new_peaks[:, None])
        sums = sums * fading + tl.sum(weights, 1)
        totals = tl.dot(weights.to(tile.dtype), values, totals * fading[:, None], input_precision="ieee")
        peaks = new_peaks
    sums = tl.where(sums == 0, 1.0, sums)
    return totals / sums[:, None], peaks + tl.log2(sums)


@triton.jit
def _merge(
    results: Results,
    first_results: tl.tensor,
    out: tl.tensor,
    head_count: tl.constexpr,
    size: tl.constexpr,
    padded_size: tl.constexpr,
    depth: tl.constexpr,
    breadth: tl.constexpr,
) -> None:
    """Takes `depth` results of `breadth` heads at a time. A row of padding has none, and gets zeros."""
    row = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * breadth + tl.arange(0, breadth)
    dimensions = tl.arange(0, padded_size)
    peaks = tl.full([breadth], _NO_SCORE, tl.float32)
    sums = tl.full([breadth], 0.0, tl.float32)
    totals = tl.full([breadth, padded_size], 0.0, tl.float32)
    stop = tl.load(first_results + row + 1)
    for first in range(tl.load(first_results + row), stop, depth):
        numbers = first + tl.arange(0, depth)[:, None]
        live = (numbers < stop) & (heads[None, :] < head_count)
        lines = numbers.to(tl.int64) * head_count + heads[None, :]
        log_sums = tl.load(results.log_sums + lines, live, float("-inf"))
        inside = live[:, :, None] & (dimensions[None, None, :] < size)
        means = tl.load(results.means + lines[:, :, None] * size + dimensions[None, None, :], inside, 0.0)

        new_peaks = tl.maximum(peaks, tl.max(log_sums, 0))
        fading = tl.exp2(peaks - new_peaks)
        weights = tl.exp2(log_sums - new_peaks[None, :])
        sums = sums * fading + tl.sum(weights, 0)
        totals = totals * fading[:, None] + tl.sum(means * weights[:, :, None], 0)
        peaks = new_peaks
    target = out + (row * head_count + heads[:, None]) * size + dimensions[None, :]
    merged = totals / tl.where(sums == 0, 1.0, sums)[:, None]
    tl.store(target, merged, (heads[:, None] < head_count) & (dimensions[None, :] < size))
