"""An orthogonal transform of 128 inputs, applied to weights and rows alike, which leaves products unchanged.

It is a Hadamard matrix, which spreads an outlier evenly over its group. What is left is nearly normally
distributed, so one scale serves the whole group, with less error than a scale for each 32 has without it.
"""

import hashlib

from llvmlite import ir
from numba import types

from forkwright.kernels.cpu import emit
from forkwright.kernels.cpu.compiler import FLOATS, primitive
from forkwright.kernels.cpu.emit import FLOAT_VECTOR, LANES, Builder, Value
from forkwright.kernels.cpu.layouts import WIDE_GROUP

_SIGNS = [byte % 2 * 2.0 - 1 for byte in hashlib.shake_128(b"").digest(WIDE_GROUP)]
"""Arbitrary. Without them, the mean of inputs that are all positive would become one large value."""

_STARTS = range(0, WIDE_GROUP, LANES)


@primitive(types.void, FLOATS, FLOATS)
def rotate(builder: Builder, source: Value, target: Value) -> None:
    """It is its own inverse. `target` may be `source`."""
    vectors = [emit.read(builder, emit.offset(builder, source, start), FLOAT_VECTOR) for start in _STARTS]
    vectors = [_within(builder, vector) for vector in _with_signs(builder, vectors, 1.0)]
    vectors = _with_signs(builder, _across(builder, vectors), WIDE_GROUP**-0.5)
    for start, vector in zip(_STARTS, vectors, strict=True):
        emit.write(builder, emit.offset(builder, target, start), vector)


def _with_signs(builder: Builder, vectors: list[Value], size: float) -> list[Value]:
    factors = ([sign * size for sign in _SIGNS[start : start + LANES]] for start in _STARTS)
    return [builder.fmul(vector, FLOAT_VECTOR(own)) for vector, own in zip(vectors, factors, strict=True)]


def _within(builder: Builder, vector: Value) -> Value:
    """The butterflies between the lanes of one vector."""
    for distance in (1, 2, 4, 8):
        partners = emit.shuffle(builder, vector, (lane ^ distance for lane in range(LANES)))
        signs = ir.Constant(FLOAT_VECTOR, [-1.0 if lane & distance else 1.0 for lane in range(LANES)])
        vector = emit.multiply_add(builder, vector, signs, partners)
    return vector


def _across(builder: Builder, vectors: list[Value]) -> list[Value]:
    """The butterflies between vectors."""
    if len(vectors) == 1:
        return vectors
    half = len(vectors) // 2
    pairs = list(zip(_across(builder, vectors[:half]), _across(builder, vectors[half:]), strict=True))
    return [combine(*pair) for combine in (builder.fadd, builder.fsub) for pair in pairs]
