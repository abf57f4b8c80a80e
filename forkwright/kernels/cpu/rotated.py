"""Quantizes weights for the rotated layouts, with a search for each group's scale."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forkwright.kernels.cpu.compiler import BoundKernel, compiled
from forkwright.kernels.cpu.emit import LANES
from forkwright.kernels.cpu.layouts import WIDE_GROUP, WeightLayout
from forkwright.kernels.cpu.memory import Pointer
from forkwright.kernels.cpu.rotation import rotate
from forkwright.kernels.cpu.vectors import (
    Vector,
    largest,
    load,
    maximum,
    multiply_add,
    nearest_whole,
    splat,
    store,
    total,
    where,
)

_TRIALS = {4: 12, 5: 8, 6: 6, 8: 1}
"""How many scales are tried, by the number of bits."""

_TABLE_SIZE = 16


class _Levels(NamedTuple):
    lowest: float
    highest: float
    has_table: int
    table: Pointer
    """Without one, the levels are all the integers in their range."""


class _Search(NamedTuple):
    """A work item is a group, which is overwritten with its rotation."""

    weights: Pointer
    levels: _Levels
    trials: int
    scales: Pointer


def search_scales(weights: NDArray[np.float32], layout: WeightLayout) -> NDArray[np.float32]:
    """Rotate `weights` in place, and return a scale for each group."""
    scales = np.empty(weights.size // WIDE_GROUP, np.float32)
    job = _Search(Pointer(weights), _levels(layout), _TRIALS[layout.codes.bits], Pointer(scales))
    BoundKernel(_search, job)(0, len(scales), job.scales)
    return scales


def round_to_codes(weights: NDArray[np.float32], scales: NDArray[np.float32], layout: WeightLayout) -> None:
    """Replace each rotated weight with the index of its nearest level."""
    job = _Search(Pointer(weights), _levels(layout), 0, Pointer(scales))
    BoundKernel(_round, job)(0, len(scales), job.scales)


def _levels(layout: WeightLayout) -> _Levels:
    codes, zero = layout.codes, float(layout.zero)
    table = np.array(codes.table or [0], np.float32) - np.float32(zero)
    return _Levels(-zero, codes.largest - zero, int(bool(codes.table)), Pointer(table))


def _search(job: Pointer, first: int, last: int, _scratch: Pointer) -> None:
    weights, levels, trials, scales = job[0]
    for index in range(first, last):
        group = weights + index * WIDE_GROUP
        rotate(group, group)
        peak, best = _peak(group), -1.0
        scales[index] = peak * 0.0  # It stays NaN for a group that is not finite.
        for trial in range(trials):
            # The peak goes near the lowest level. Beyond it, the peak is clipped and the rest get finer.
            reach = levels.lowest + 2.0 * (trials > 1) - trial * (0.9 if levels.has_table else 0.5)
            scale, explained = _fit(group, levels, reach / peak)
            if explained > best:
                scales[index], best = scale, explained


@compiled
def _peak(group: Pointer) -> float:
    """The element of the largest magnitude, with its sign."""
    highest, negated = load(group), 0.0 - load(group)
    for index in range(LANES, WIDE_GROUP, LANES):
        highest, negated = maximum(load(group + index), highest), maximum(0.0 - load(group + index), negated)
    peak: float = largest(highest) if largest(highest) > largest(negated) else -largest(negated)
    return peak


@compiled
def _fit(group: Pointer, levels: _Levels, inverse: float) -> tuple[float, float]:
    """Round with one scale. Return the least-squares scale for that rounding, and the energy it explains."""
    products, squares = splat(0.0), splat(0.0)
    for index in range(0, WIDE_GROUP, LANES):
        level, _ = _nearest(load(group + index) * inverse, levels)
        products, squares = (
            multiply_add(level, load(group + index), products),
            multiply_add(level, level, squares),
        )
    scale = total(products) / total(squares)
    return scale, scale * total(products) if math.isfinite(inverse) else -1.0


@compiled
def _nearest(values: Vector, levels: _Levels) -> tuple[Vector, Vector]:
    """The nearest levels, and their indices."""
    if not levels.has_table:
        level = maximum(nearest_whole(where(values > levels.highest, levels.highest, values)), levels.lowest)
        return level, level - levels.lowest
    level, code = splat(levels.lowest), splat(0.0)
    for index in range(1, _TABLE_SIZE):
        is_above = values + values > levels.table[index - 1] + levels.table[index]
        level, code = where(is_above, levels.table[index], level), where(is_above, index, code)
    return level, code


def _round(job: Pointer, first: int, last: int, _scratch: Pointer) -> None:
    weights, levels, _, scales = job[0]
    for index in range(first, last):
        group, inverse = weights + index * WIDE_GROUP, 1.0 / scales[index] if scales[index] else 0.0
        for start in range(0, WIDE_GROUP, LANES):
            store(group + start, _nearest(load(group + start) * inverse, levels)[1])
