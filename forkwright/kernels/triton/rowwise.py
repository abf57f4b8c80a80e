"""Row-wise kernels: RMSNorm, RMSNorm of query and key heads, and gated activations."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from forkwright.kernels.interface import Activation
from forkwright.kernels.triton.launch import launch

_GATE_BLOCK = 1024


def norm(rows: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    count, width = rows.shape
    out, block = torch.empty_like(rows), triton.next_power_of_2(width)
    launch(_norm, (count,), rows, weight, out, float(epsilon), width, block, warps=8 if block > 2048 else 4)
    return out


@triton.jit
def _norm(
    rows: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    epsilon: float,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    columns = tl.arange(0, block)
    inside = columns < width
    indices = tl.program_id(0).to(tl.int64) * width + columns
    row = tl.load(rows + indices, inside, 0.0).to(tl.float32)
    normed = row * tl.rsqrt(tl.sum(row * row, 0) / width + epsilon)
    tl.store(out + indices, normed * tl.load(weight + columns, inside), inside)


def norm_heads(projected: Tensor, weights: tuple[Tensor, Tensor], epsilon: float, heads: int) -> None:
    """Normalize query and key heads in place. A row is `heads` queries, then keys, then as many values."""
    (count, width), size = projected.shape, len(weights[0])
    grid, block = (count, (width // size + heads) // 2), triton.next_power_of_2(size)
    launch(_norm_heads, grid, projected, *weights, float(epsilon), width, heads, size, block, warps=1)


@triton.jit
def _norm_heads(
    projected: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    epsilon: float,
    width: tl.constexpr,
    heads: tl.constexpr,
    size: tl.constexpr,
    block: tl.constexpr,
) -> None:
    dimensions = tl.arange(0, block)
    inside = dimensions < size
    pointers = projected + tl.program_id(0).to(tl.int64) * width + tl.program_id(1) * size + dimensions
    head = tl.load(pointers, inside, 0.0).to(tl.float32)
    weight = tl.where(
        tl.program_id(1) < heads,
        tl.load(query_weight + dimensions, inside),
        tl.load(key_weight + dimensions, inside),
    )
    tl.store(pointers, head * tl.rsqrt(tl.sum(head * head, 0) / size + epsilon) * weight, inside)


def gate(halves: Tensor, activation: Activation) -> Tensor:
    """`activation(gate) * up`, where each row of `halves` is the gate projection and then the up one."""
    count, width = len(halves), halves.shape[1] // 2
    out = halves.new_empty(count, width)
    grid = (count, triton.cdiv(width, _GATE_BLOCK))
    launch(_gate, grid, halves, out, width, activation is Activation.GELU_TANH, _GATE_BLOCK)
    return out


@triton.jit
def _gate(
    halves: tl.tensor, out: tl.tensor, width: tl.constexpr, is_gelu: tl.constexpr, block: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * block + tl.arange(0, block)
    inside = columns < width
    gates = tl.load(halves + row * 2 * width + columns, inside, 0.0).to(tl.float32)
    ups = tl.load(halves + row * 2 * width + width + columns, inside, 0.0).to(tl.float32)
    # GELU's (1 + tanh(x)) / 2 is the sigmoid of 2x, and its constant here is 2 * sqrt(2 / pi).
    argument = 1.5957691216057308 * (gates + 0.044715 * gates * gates * gates) if is_gelu else gates
    tl.store(out + row * width + columns, gates * tl.sigmoid(argument) * ups, inside)
