"""Rounds activations to int8 or int16, for a matmul with integer weights.

Each group of a row has its own scale, so an outlier affects no other group, and a row no other row.
"""

import math
from typing import NamedTuple

import numpy as np

from forkwright.kernels.cpu import products
from forkwright.kernels.cpu.compiler import compiled
from forkwright.kernels.cpu.emit import LANES
from forkwright.kernels.cpu.layouts import WeightLayout
from forkwright.kernels.cpu.memory import Grid, Pointer
from forkwright.kernels.cpu.rotation import rotate
from forkwright.kernels.cpu.vectors import (
    largest,
    load,
    magnitude,
    maximum,
    multiply_add,
    nearest_whole,
    splat,
    store,
    store_bits,
    store_int8,
    store_int16,
    total,
)
from forkwright.kernels.number_formats import INT16_ROW_LENGTH

SCALE, CORRECTION, TOTAL, TRAILER = range(4)
"""The words that follow a group's integers.

The correction is the int32 from which a dot product starts, to cancel the zero of the weights' codes. The
total is the sum of the integers, as a float, for weights that have offsets.
"""

INT16 = 0
"""In place of the largest int8, for rows that are int16."""


class RowFormat(NamedTuple):
    """How rows are rounded for one layout."""

    largest_int8: int
    group: int
    groups: int
    value_words: int
    group_words: int
    zero: int
    needs_total: int
    is_rotated: int

    @staticmethod
    def of(layout: WeightLayout, largest_int8: int) -> "RowFormat":
        words = layout.group // (4 if largest_int8 else 2)
        zero = layout.zero - (products.int8_bias(layout.codes.largest) if largest_int8 else 0)
        flags = int(bool(zero) or layout.has_offsets), int(layout.is_rotated)
        return RowFormat(largest_int8, layout.group, layout.groups, words, words + TRAILER, zero, *flags)


def largest_int8_for(layout: WeightLayout) -> int:
    """The largest value of the rows that `layout` is quickest with, or `INT16`."""
    if layout.codes.bits > 8:
        return INT16
    found = products.int8_products(layout.codes.largest, 127)
    # Without VNNI, one bit less doubles the sums that fit in an int16. Rotated rows can spare it.
    if layout.is_rotated and (fewer := products.int8_products(layout.codes.largest, 63)):
        return 127 if found and found.steps == fewer.steps else 63
    return 127 if found else INT16


class Round(NamedTuple):
    """Arguments of `round_rows`. A work item is a row."""

    rows: Grid
    width: int
    """A multiple of `LANES`. The inputs beyond it are zeros."""
    blocks: int
    format: RowFormat
    out: Grid
    """Block-major: each row of this grid holds one block of every input row."""


def round_rows(job: Pointer, first: int, last: int, scratch: Pointer) -> None:
    rows, width, blocks, form, out = job[0]
    for row in range(first, last):
        for block in range(blocks):
            target = out.start + (block * out.stride + row * form.groups * form.group_words)
            for group in range(form.groups):
                start = (block * form.groups + group) * form.group
                source = rows.start + (row * rows.stride + start)
                if start + form.group > width:
                    source = _padded(source, width - start, form.group, scratch)
                if form.is_rotated:
                    rotate(source, scratch)
                    source = scratch
                round_group(source, form, target + group * form.group_words)


@compiled
def _padded(source: Pointer, count: int, size: int, target: Pointer) -> Pointer:
    for index in range(0, size, LANES):
        store(target + index, load(source + index) if index < count else splat(0.0))
    return target


@compiled
def round_group(source: Pointer, form: RowFormat, target: Pointer) -> None:
    """`target` may be `source`."""
    if form.largest_int8:
        scale, inverse = _int8_scale(source, form.group, form.largest_int8)
    else:
        scale, inverse = _int16_scale(source, form.group)
    rounded_total = _sum_rounded(source, form.group, inverse) if form.needs_total else np.float32(0)
    for index in range(0, form.group, LANES):
        if form.largest_int8:
            store_int8(target + index // 4, load(source + index) * inverse)
        else:
            store_int16(target + index // 2, load(source + index) * inverse)
    trailer = target + form.value_words
    trailer[SCALE], trailer[TOTAL] = scale, rounded_total
    store_bits(trailer + CORRECTION, np.int32(rounded_total) * -form.zero)


@compiled
def _int8_scale(source: Pointer, count: int, largest_int8: int) -> tuple[float, float]:
    """The scale, which is NaN unless all elements are finite, and its inverse."""
    maxima, poison = splat(1e-30), splat(0.0)
    for index in range(0, count, LANES):
        maxima = maximum(magnitude(load(source + index)), maxima)
        poison = multiply_add(load(source + index), 0.0, poison)
    peak = largest(maxima) + total(poison)
    return peak * np.float32(1 / largest_int8), np.float32(largest_int8) / peak


@compiled
def _sum_rounded(source: Pointer, count: int, inverse: float) -> float:
    """It is exact, since a float32 holds integers up to 2**24."""
    sums = splat(0.0)
    for index in range(0, count, LANES):
        sums += nearest_whole(load(source + index) * inverse)
    result: float = total(sums)
    return result


@compiled
def _int16_scale(source: Pointer, count: int) -> tuple[float, float]:
    squares = splat(1e-30)
    for index in range(0, count, LANES):
        squares = multiply_add(load(source + index), load(source + index), squares)
    length = math.sqrt(total(squares))
    return length * float(np.float32(1 / INT16_ROW_LENGTH)), float(np.float32(INT16_ROW_LENGTH) / length)
