"""Causal depthwise convolution. Its state is the inputs before the current one, oldest first.

Channels are processed in bands. A band's state is contiguous in a page, with a row for each earlier input.
"""

from typing import NamedTuple

from forkwright.kernels.cpu.activations import activate
from forkwright.kernels.cpu.compiler import compiled
from forkwright.kernels.cpu.emit import LANES
from forkwright.kernels.cpu.layouts import BLOCK
from forkwright.kernels.cpu.memory import Grid, Pointer
from forkwright.kernels.cpu.rowwise import row_of
from forkwright.kernels.cpu.states import LayerStates
from forkwright.kernels.cpu.vectors import first_lanes, load, multiply_add, prefetch, store
from forkwright.protocol.step import NO_STATE

BAND = 256


class Convolve(NamedTuple):
    """Arguments of `convolve`. A work item is a band of one chunk."""

    rows: Grid
    channels: int
    taps: int
    weights: Grid
    """A row for each tap."""
    bias: Pointer
    activation: int
    states: LayerStates
    out: Grid


class _BandInputs(NamedTuple):
    """One chunk's inputs, in the `width` channels from `column` on."""

    column: int
    width: int
    rows: Grid
    earlier: Grid
    """The inputs before `rows`, at negative indices."""


def convolve(job: Pointer, first: int, last: int, scratch: Pointer) -> None:
    task: Convolve = job[0]
    states, history = task.states, task.taps - 1
    for item in range(first, last):
        band, chunk = divmod(item, states.span_count[0])
        first_row, end, state = states.spans[chunk]
        column = band * BAND
        width = min(BAND, -(-task.channels // BLOCK) * BLOCK - column)
        pool = Grid(states.pool.start + column * history, states.pool.stride)
        # The state is copied, because a save may overwrite it while later rows still need it.
        for index in range(0, history * width, LANES):
            if state == NO_STATE:
                store(scratch + index, 0.0)
            else:
                store(scratch + index, load(row_of(pool, state) + index))
        rows = Grid(row_of(task.rows, first_row) + column, task.rows.stride)
        inputs = _BandInputs(column, width, rows, Grid(scratch + history * width, width))
        for row in range(first_row, end):
            _convolve_row(task, inputs, row - first_row, row_of(task.out, row) + column)
            if states.saves[row] != NO_STATE:
                _save(inputs, row - first_row, history, row_of(pool, states.saves[row]))


@compiled
def _input(inputs: _BandInputs, row: int) -> Pointer:
    return row_of(inputs.rows if row >= 0 else inputs.earlier, row)


@compiled
def _convolve_row(task: Convolve, inputs: _BandInputs, row: int, out: Pointer) -> None:
    for index in range(0, inputs.width, LANES):
        # Rows are too far apart for the processor's own prefetching.
        prefetch(row_of(inputs.rows, row + 2) + index)
        prefetch(out + (2 * task.out.stride + index))
        channel = inputs.column + index
        sums = load(task.bias + channel)
        for tap in range(task.taps):
            source = _input(inputs, row + 1 - task.taps + tap)
            sums = multiply_add(load(source + index), load(row_of(task.weights, tap) + channel), sums)
        store(out + index, first_lanes(activate(sums, task.activation), task.channels - channel))


@compiled
def _save(inputs: _BandInputs, row: int, history: int, state: Pointer) -> None:
    for slot in range(history):
        source = _input(inputs, row + 1 - history + slot)
        for index in range(0, inputs.width, LANES):
            store(state + (slot * inputs.width + index), load(source + index))
