"""Activation functions on vectors, and the kernel that gates rows with them."""

import math
from typing import NamedTuple

from forkwright.kernels.cpu.compiler import compiled
from forkwright.kernels.cpu.emit import LANES
from forkwright.kernels.cpu.layouts import BLOCK
from forkwright.kernels.cpu.memory import Grid, Pointer
from forkwright.kernels.cpu.vectors import Vector, first_lanes, load, maximum, sigmoid, splat, store, where
from forkwright.kernels.interface import SWIGLU_LIMIT, SWIGLU_SLOPE, Activation

_SILU = int(Activation.SILU)
_GELU_TANH = int(Activation.GELU_TANH)
_SIGMOID = int(Activation.SIGMOID)
_RELU = int(Activation.RELU)
_CLAMPED_SWIGLU = int(Activation.CLAMPED_SWIGLU)
_GELU_SLOPE = math.sqrt(8 / math.pi)


@compiled
def activate(vector: Vector, activation: int) -> Vector:
    if activation == _SILU:
        return vector * sigmoid(vector)
    if activation == _GELU_TANH:
        return vector * sigmoid(vector * (vector * vector * (0.044715 * _GELU_SLOPE) + _GELU_SLOPE))
    if activation == _SIGMOID:
        return sigmoid(vector)
    return maximum(0.0, vector) if activation == _RELU else vector


@compiled
def apply_gate(gate: Vector, up: Vector, activation: int) -> Vector:
    if activation != _CLAMPED_SWIGLU:
        return activate(gate, activation) * up
    gate = where(gate > SWIGLU_LIMIT, SWIGLU_LIMIT, gate)
    up = maximum(-SWIGLU_LIMIT, where(up > SWIGLU_LIMIT, SWIGLU_LIMIT, up))
    return gate * sigmoid(gate * SWIGLU_SLOPE) * (up + 1.0)


class GateRows(NamedTuple):
    """Arguments of `gate_rows`. A work item is a row."""

    rows: Grid
    width: int
    gates: Grid
    has_one_gate: int
    activation: int
    out: Grid


def gate_rows(job: Pointer, first: int, last: int, _scratch: Pointer) -> None:
    rows, width, gates, has_one_gate, activation, out = job[0]
    for row in range(first, last):
        source, own_gates = rows.start + row * rows.stride, gates.start + row * gates.stride
        for column in range(0, -(-width // BLOCK) * BLOCK, LANES):
            gate = splat(own_gates[0]) if has_one_gate else load(own_gates + column)
            gated = apply_gate(gate, load(source + column), activation)
            store(out.start + (row * out.stride + column), first_lanes(gated, width - column))
