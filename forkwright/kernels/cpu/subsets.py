"""Work for only some of a step's rows: those that chose an expert, or those of one adapter.

Their rows are gathered, go through the ordinary kernels, and are added back. A replay passes over kernels
that have no rows, so an expert that nobody chose is never read. Subsets take their turns in a fixed order, so
a row's sum does not depend on its neighbours' choices.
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

_TAKEN = -1.0


@dataclass(frozen=True)
class Subset:
    items: Pointer
    """The rows' numbers."""
    count: Pointer
    shares: Pointer
    """What each row's result is multiplied by."""


class Choices(NamedTuple):
    """A subset for each expert."""

    rows: Grid
    shares: Grid
    counts: Pointer
    experts: int


def new_choices(experts: int, most_rows: int) -> tuple[Choices, list[Subset]]:
    rows, shares = np.zeros((experts, most_rows), np.int64), np.zeros((experts, most_rows), np.float32)
    counts = np.zeros((experts, 1), np.int64)
    subsets = [
        Subset(Pointer(rows[each]), Pointer(counts[each]), Pointer(shares[each])) for each in range(experts)
    ]
    whole = Choices(
        Grid(Pointer(rows), most_rows), Grid(Pointer(shares), most_rows), Pointer(counts), experts
    )
    return whole, subsets


class Route(NamedTuple):
    """One unit, which must run even without rows, to empty the subsets."""

    scores: Grid
    row_count: Pointer
    chosen: int
    normalizes: int
    choices: Choices


def route(job: Pointer, _first: int, _last: int, scratch: Pointer) -> None:
    scores, row_count, chosen, normalizes, (rows, shares, counts, experts) = job[0]
    for expert in range(experts):
        counts[expert] = 0
    for row in range(row_count[0]):
        everyone, winners = _exponentiate(row_of(scores, row), experts, scratch), 0.0
        for _ in range(chosen):
            best = _best(scratch, experts)
            row_of(rows, best)[counts[best]], row_of(shares, best)[counts[best]] = row, scratch[best]
            winners += scratch[best]
            scratch[best] = _TAKEN
        for expert in range(experts):
            if scratch[expert] == _TAKEN:
                row_of(shares, expert)[counts[expert]] /= winners if normalizes else everyone
                counts[expert] += 1


@compiled
def _exponentiate(scores: Pointer, count: int, weights: Pointer) -> float:
    """A softmax's numerators. Returns their sum."""
    peak, weight_sum = scores[0], 0.0
    for index in range(count):
        peak = max(peak, scores[index])
    for index in range(count):
        weights[index] = math.exp(scores[index] - peak)
        weight_sum += weights[index]
    return weight_sum


@compiled
def _best(weights: Pointer, count: int) -> int:
    """Never one that is taken, even if the rest are not numbers."""
    best = -1
    for index in range(count):
        if weights[index] != _TAKEN and (best < 0 or weights[index] > weights[best]):
            best = index
    return best


class Scatter(NamedTuple):
    """A unit is a row of `part`."""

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
