"""The linear recurrences of Gated DeltaNet and Mamba-2.

A state's value columns do not interact, so each head's state is stored and processed in strips of 32 columns.
A strip stays in the L1 cache for a whole chunk. One pass over it for each token decays it, writes to it, and
multiplies it by both the token's query and the next token's key. Tokens go strictly one at a time: the
chunked form of these recurrences would make the results depend on where chunks begin.
"""

import math
from typing import NamedTuple

from forkwright.kernels.cpu.compiler import compiled
from forkwright.kernels.cpu.emit import LANES
from forkwright.kernels.cpu.memory import Grid, Pointer
from forkwright.kernels.cpu.rowwise import clear_padding, row_of, sum_of_squares
from forkwright.kernels.cpu.states import LayerStates, RowSpan
from forkwright.kernels.cpu.vectors import (
    Vector,
    flush_subnormals,
    load,
    load_first,
    multiply_add,
    prefetch,
    restore_float_mode,
    splat,
    store,
    store_first,
)
from forkwright.kernels.interface import L2_NORM_EPSILON, Scan
from forkwright.protocol.step import NO_STATE

STRIP = 2 * LANES


class ScanTask(NamedTuple):
    """Arguments of `prepare_scan`, whose work item is a row, and of `scan`, whose is a strip of one chunk."""

    rows: Grid
    gates: Grid
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    is_delta_rule: int
    lowest_step: float
    highest_step: float
    decay_rates: Pointer
    step_bias: Pointer
    skips: Pointer
    prepared: Grid
    """Each key head's query and key, and then each value head's decay and the weight of what it writes."""
    states: LayerStates
    out: Grid


def strip_count(shape: Scan) -> int:
    return shape.value_heads * -(-shape.value_size // STRIP)


def prepared_width(shape: Scan) -> int:
    return 2 * (shape.key_heads * shape.key_size + shape.value_heads)


def prepare_scan(job: Pointer, first: int, last: int, _scratch: Pointer) -> None:
    """Compute what all strips of a head have in common."""
    task: ScanTask = job[0]
    size, heads = task.key_size, task.key_heads
    for row in range(first, last):
        prepared = row_of(task.prepared, row)
        for index in range(2 * heads):
            is_key, head = divmod(index, heads)
            source, factor = row_of(task.rows, row) + index * size, 1.0
            if task.is_delta_rule:
                factor /= math.sqrt(
                    (sum_of_squares(source, size) + L2_NORM_EPSILON) * (1 if is_key else size)
                )
            target = prepared + (2 * head + is_key) * size
            for column in range(0, size, LANES):
                store_first(target + column, load(source + column) * factor, size - column)
        _prepare_gates(task, row_of(task.gates, row), prepared + 2 * heads * size)
        clear_padding(task.out, row, task.value_heads * task.value_size)


@compiled
def _prepare_gates(task: ScanTask, gates: Pointer, out: Pointer) -> None:
    for head in range(task.value_heads):
        biased = gates[head] + task.step_bias[head]
        softplus = max(biased, 0.0) + math.log1p(math.exp(-abs(biased)))
        step = min(max(softplus, task.lowest_step), task.highest_step)
        out[2 * head] = math.exp(-task.decay_rates[head] * step)
        out[2 * head + 1] = (
            1 / (1 + math.exp(-gates[task.value_heads + head])) if task.is_delta_rule else step
        )


def scan(job: Pointer, first: int, last: int, scratch: Pointer) -> None:
    task: ScanTask = job[0]
    spans, strip_floats = task.states.spans, task.key_size * STRIP
    # States decay towards zero, and arithmetic on subnormals is about a hundred times slower.
    float_mode = flush_subnormals()
    for item in range(first, last):
        strip, chunk = divmod(item, task.states.span_count[0])
        next_strip, next_chunk = divmod(item + 1, task.states.span_count[0])
        ahead = row_of(task.states.pool, max(spans[next_chunk].state, 0)) + next_strip * strip_floats
        _scan_strip(task, strip, spans[chunk], ahead, scratch)
    restore_float_mode(float_mode)


@compiled
def _scan_strip(task: ScanTask, strip: int, span: RowSpan, ahead: Pointer, scratch: Pointer) -> None:
    """The first and last passes each prefetch half of the next work item's strip, which is at `ahead`."""
    size, saves = task.key_size, task.states.saves
    head, part = divmod(strip, -(-task.value_size // STRIP))
    column, width = head * task.value_size + part * STRIP, task.value_size - part * STRIP
    key_head, keys_end = head // (task.value_heads // task.key_heads), 2 * task.key_heads * size
    queries = Grid(task.prepared.start + 2 * key_head * size, task.prepared.stride)
    pool = Grid(task.states.pool.start + strip * size * STRIP, task.states.pool.stride)
    source = _cleared(scratch, size * STRIP) if span.state == NO_STATE else row_of(pool, span.state)
    recalled = _recall(source, row_of(queries, span.first) + size, size, ahead)
    for row in range(span.first, span.end):
        gates = row_of(task.prepared, row) + (keys_end + 2 * head)
        inputs, out = row_of(task.rows, row) + (keys_end + column), row_of(task.out, row) + column
        _prefetch_next_row(task, gates, inputs, out)
        values = load_first(inputs, width), load_first(inputs + LANES, width - LANES)
        left, right = values
        if task.is_delta_rule:
            left, right = left - recalled[0] * gates[0], right - recalled[1] * gates[0]
        own, is_last = row_of(queries, row), row + 1 == span.end
        token = _Token(own, own + size, row_of(queries, min(row + 1, span.end - 1)) + size, gates[0])
        upcoming = Grid(ahead + size * LANES, LANES) if is_last else Grid(row_of(queries, row + 2), 2)
        target = scratch if saves[row] == NO_STATE else row_of(pool, saves[row])
        outputs, recalled = _update(
            source, target, size, token, (left * gates[1], right * gates[1]), upcoming
        )
        store_first(out, multiply_add(values[0], task.skips[head], outputs[0]), width)
        store_first(out + LANES, multiply_add(values[1], task.skips[head], outputs[1]), width - LANES)
        source = target


class _Token(NamedTuple):
    query: Pointer
    key: Pointer
    next_key: Pointer
    decay: float


_Pair = tuple[Vector, Vector]
"""A number for each column of a strip."""


@compiled
def _recall(state: Pointer, key: Pointer, size: int, ahead: Pointer) -> _Pair:
    """`key @ state`, summed in the same order as in `_update`."""
    left = right = splat(0.0)
    for index in range(size):
        prefetch(ahead + index * LANES)
        left = multiply_add(load(state + index * STRIP), key[index], left)
        right = multiply_add(load(state + (index * STRIP + LANES)), key[index], right)
    return left, right


@compiled
def _update(
    source: Pointer, target: Pointer, size: int, token: _Token, written: _Pair, ahead: Grid
) -> tuple[_Pair, _Pair]:
    """`target = source * decay + outer(key, written)`. Returns `query @ target` and `next_key @ target`."""
    output_left = output_right = recalled_left = recalled_right = splat(0.0)
    for index in range(size):
        prefetch(row_of(ahead, index))
        query, key, next_key = token.query[index], token.key[index], token.next_key[index]
        left = multiply_add(written[0], key, load(source + index * STRIP) * token.decay)
        right = multiply_add(written[1], key, load(source + (index * STRIP + LANES)) * token.decay)
        store(target + index * STRIP, left)
        store(target + (index * STRIP + LANES), right)
        output_left = multiply_add(left, query, output_left)
        output_right = multiply_add(right, query, output_right)
        recalled_left = multiply_add(left, next_key, recalled_left)
        recalled_right = multiply_add(right, next_key, recalled_right)
    return (output_left, output_right), (recalled_left, recalled_right)


@compiled
def _prefetch_next_row(task: ScanTask, gates: Pointer, values: Pointer, out: Pointer) -> None:
    prefetch(gates + task.prepared.stride)
    for column in range(0, STRIP, LANES):
        prefetch(values + (task.rows.stride + column))
        prefetch(out + (task.out.stride + column))


@compiled
def _cleared(floats: Pointer, count: int) -> Pointer:
    for index in range(0, count, LANES):
        store(floats + index, 0.0)
    return floats
