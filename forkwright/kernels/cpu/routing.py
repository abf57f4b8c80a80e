"""The kernels of a mixture of experts.

Each of a row's choices gets a slot, and slots are sorted by expert. One grouped matmul then covers every
chosen expert, and never reads the others' weights. A row's results are added in the order of its choices, so
its sum does not depend on how other rows are routed.
"""

import math
from typing import NamedTuple

from forkwright.kernels.cpu.compiler import compiled
from forkwright.kernels.cpu.emit import LANES
from forkwright.kernels.cpu.matmul import Panels, Product
from forkwright.kernels.cpu.memory import Grid, Pointer
from forkwright.kernels.cpu.rowwise import row_of
from forkwright.kernels.cpu.thread_pool import call_kernel
from forkwright.kernels.cpu.vectors import load, multiply_add, store

NO_SLOT = -1
_EXPERT, _FIRST_SLOT, _SLOT_COUNT, GROUP_FIELDS = range(4)


class Choices(NamedTuple):
    """For each row, its `chosen` experts from the best down, their weights, and their slots."""

    chosen: int
    experts: Grid
    """It has one spare column."""
    shares: Grid
    slots: Grid


class Route(NamedTuple):
    """Arguments of `route`. A work item is a row."""

    scores: Grid
    expert_count: int
    normalizes: int
    is_sigmoid: int
    bias: Pointer
    scales: Pointer
    choices: Choices


def route(job: Pointer, first: int, last: int, scratch: Pointer) -> None:
    scores, expert_count, normalizes, is_sigmoid, bias, scales, choices = job[0]
    for row in range(first, last):
        experts, shares = row_of(choices.experts, row), row_of(choices.shares, row)
        _weigh(row_of(scores, row), expert_count, is_sigmoid, scratch)
        _choose(scratch, bias, expert_count, choices.chosen, experts)
        chosen_total = 1e-20
        for choice in range(choices.chosen):
            chosen_total += scratch[experts[choice]]
        for choice in range(choices.chosen):
            expert = experts[choice]
            shares[choice] = scratch[expert] * scales[expert] / (chosen_total if normalizes else 1.0)


@compiled
def _weigh(scores: Pointer, count: int, is_sigmoid: int, weights: Pointer) -> None:
    if is_sigmoid:
        for index in range(count):
            weights[index] = 1 / (1 + math.exp(-scores[index]))
        return
    peak, weight_sum = scores[0], 0.0
    for index in range(count):
        peak = max(peak, scores[index])
    for index in range(count):
        weights[index] = math.exp(scores[index] - peak)
        weight_sum += weights[index]
    for index in range(count):
        weights[index] /= weight_sum


@compiled
def _choose(weights: Pointer, bias: Pointer, expert_count: int, count: int, best: Pointer) -> None:
    """An insertion sort that keeps the top `count`. They are distinct even if the weights are NaN."""
    for expert in range(expert_count):
        biased, rank = weights[expert] + bias[expert], min(expert, count)
        while rank and biased > weights[best[rank - 1]] + bias[best[rank - 1]]:
            best[rank] = best[rank - 1]
            rank -= 1
        best[rank] = expert


class Slots(NamedTuple):
    """The choices that fell on one bank's experts, in a group for each expert that has any."""

    rows: Pointer
    slot_count: Pointer
    groups: Grid
    """For each group, its expert, its first slot and its number of slots."""
    group_count: Pointer


class AssignSlots(NamedTuple):
    """Arguments of `assign_slots`. It is one work item, and must run even without rows, to clear `slots`."""

    choices: Choices
    row_count: Pointer
    bank: Pointer
    """The experts to assign slots for."""
    bank_size: int
    cursors: Pointer
    """For each expert, the next slot of its group. Between calls, they are all `NO_SLOT`."""
    slots: Slots


def assign_slots(job: Pointer, _first: int, _last: int, _scratch: Pointer) -> None:
    """A counting sort."""
    choices, row_count, bank, bank_size, cursors, slots = job[0]
    for member in range(bank_size):
        cursors[bank[member]] = 0
    for row in range(row_count[0]):
        for choice in range(choices.chosen):
            expert = row_of(choices.experts, row)[choice]
            cursors[expert] += cursors[expert] != NO_SLOT
    _form_groups(bank, bank_size, cursors, slots)
    for row in range(row_count[0]):
        for choice in range(choices.chosen):
            expert = row_of(choices.experts, row)[choice]
            row_of(choices.slots, row)[choice] = slot = cursors[expert]
            if slot != NO_SLOT:
                slots.rows[slot], cursors[expert] = row, slot + 1
    for member in range(bank_size):
        cursors[bank[member]] = NO_SLOT


@compiled
def _form_groups(bank: Pointer, bank_size: int, cursors: Pointer, slots: Slots) -> None:
    """Turn each expert's count in `cursors` into its first slot."""
    slots.slot_count[0] = slots.group_count[0] = 0
    for member in range(bank_size):
        expert, first_slot = bank[member], slots.slot_count[0]
        count = cursors[expert]
        if count:
            group = row_of(slots.groups, slots.group_count[0])
            group[_EXPERT], group[_FIRST_SLOT], group[_SLOT_COUNT] = expert, first_slot, count
            cursors[expert] = first_slot
            slots.slot_count[0] += count
            slots.group_count[0] += 1


class ExpertWeights(NamedTuple):
    weights: Pointer
    bias: Pointer


class GroupedProduct(NamedTuple):
    """Arguments of `multiply_groups`. A work item is a panel of one group's expert."""

    multiply: int
    """The address of `matmul.multiply`, compiled for `whole`."""
    whole: Product
    """The arguments to multiply all slots by any one of the experts."""
    experts: Pointer
    panel_count: int
    groups: Grid


def multiply_groups(job: Pointer, first: int, last: int, scratch: Pointer) -> None:
    multiply, whole, experts, panel_count, groups = job[0]
    for index in range(first // panel_count, -(-last // panel_count)):
        group, start = row_of(groups, index), index * panel_count
        own, slot = experts[group[_EXPERT]], group[_FIRST_SLOT]
        product = Product(
            rows=Grid(whole.rows.start + slot * whole.row_floats, whole.rows.stride),
            row_floats=whole.row_floats,
            block_floats=whole.block_floats,
            row_counts=Grid(group + _SLOT_COUNT, 0),
            panels=Panels(
                own.weights, whole.panels.blocks, whole.panels.block_bytes, whole.panels.block_inputs
            ),
            bias=own.bias,
            activation=whole.activation,
            is_gated=whole.is_gated,
            residual=whole.residual,
            out=Grid(row_of(whole.out, slot), whole.out.stride),
        )
        call_kernel(multiply, product, max(first - start, 0), min(last - start, panel_count), scratch)


class Combine(NamedTuple):
    """Arguments of `combine`, which adds to `sums`. A work item is a row."""

    results: Grid
    """A row for each slot."""
    choices: Choices
    width: int
    sums: Grid


def combine(job: Pointer, first: int, last: int, _scratch: Pointer) -> None:
    results, choices, width, sums = job[0]
    for row in range(first, last):
        for choice in range(choices.chosen):
            slot, share = row_of(choices.slots, row)[choice], row_of(choices.shares, row)[choice]
            source, target = row_of(results, slot), row_of(sums, row)
            for column in range(0, 0 if slot == NO_SLOT else width, LANES):
                store(target + column, multiply_add(load(source + column), share, load(target + column)))
