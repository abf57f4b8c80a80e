"""Kernels for a subset of a step's rows: those routed to one expert, or those that use one adapter.

The rows are gathered, run through the ordinary kernels, and scatter-added back. A replay skips kernels that
have no rows, so an unused expert's weights are never read. Subsets run in a fixed order, so a row's sum does
not depend on how other rows are routed.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from forkwright.kernels.cpu.compiler import compiled
from forkwright.kernels.cpu.emit import LANES
from forkwright.kernels.cpu.memory import Grid, Pointer
from forkwright.kernels.cpu.rowwise import row_of
from forkwright.kernels.cpu.vectors import load, multiply_add, store

_CHOSEN = -1.0


@dataclass(frozen=True)
class Subset:
    items: Pointer
    """The row indices."""
    count: Pointer
    shares: Pointer
    """The weight of each row's result."""


class ExpertSubsets(NamedTuple):
    """Every expert's subset, as the arrays that `route` fills."""

    rows: Grid
    shares: Grid
    counts: Pointer
    experts: int


def new_expert_subsets(experts: int, max_rows: int) -> tuple[ExpertSubsets, list[Subset]]:
    rows, shares = np.zeros((experts, max_rows), np.int64), np.zeros((experts, max_rows), np.float32)
    counts = np.zeros((experts, 1), np.int64)
    subsets = [
        Subset(Pointer(rows[each]), Pointer(counts[each]), Pointer(shares[each])) for each in range(experts)
    ]
    whole = ExpertSubsets(
        Grid(Pointer(rows), max_rows), Grid(Pointer(shares), max_rows), Pointer(counts), experts
    )
    return whole, subsets


class Route(NamedTuple):
    """Arguments of `route`. It is one work item, and must run even without rows, to clear the subsets."""

    scores: Grid
    row_count: Pointer
    chosen: int
    normalizes: int
    is_sigmoid: int
    bias: Pointer
    scales: Pointer
    choices: ExpertSubsets


def route(job: Pointer, _first: int, _last: int, scratch: Pointer) -> None:
    scores, row_count, chosen, normalizes, is_sigmoid, bias, scales, (rows, shares, counts, experts) = job[0]
    for expert in range(experts):
        counts[expert] = 0
    for row in range(row_count[0]):
        _weigh(row_of(scores, row), experts, is_sigmoid, scratch)
        chosen_total = 1e-20
        for _ in range(chosen):
            best = _best(scratch, bias, experts)
            row_of(rows, best)[counts[best]], row_of(shares, best)[counts[best]] = row, scratch[best]
            chosen_total += scratch[best]
            scratch[best] = _CHOSEN
        for expert in range(experts):
            if scratch[expert] == _CHOSEN:
                row_of(shares, expert)[counts[expert]] *= scales[expert] / (
                    chosen_total if normalizes else 1.0
                )
                counts[expert] += 1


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
def _best(weights: Pointer, bias: Pointer, count: int) -> int:
    """The index of the largest biased weight. It is never one already chosen, even if the rest are NaN."""
    best = -1
    for index in range(count):
        if weights[index] != _CHOSEN and (
            best < 0 or weights[index] + bias[index] > weights[best] + bias[best]
        ):
            best = index
    return best


class Scatter(NamedTuple):
    """Arguments of `scatter`. A work item is a row of `part`."""

    part: Grid
    rows: Pointer
    shares: Pointer
    width: int
    sums: Grid


def scatter(job: Pointer, first: int, last: int, _scratch: Pointer) -> None:
    part, rows, shares, width, sums = job[0]
    for index in range(first, last):
        source, target = row_of(part, index), row_of(sums, rows[index])
        for column in range(0, width, LANES):
            store(target + column, multiply_add(load(source + column), shares[index], load(target + column)))
