"""Row-wise kernels: RMSNorm of rows, groups and heads, and gated activations."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from forkwright.kernels.interface import SWIGLU_LIMIT, SWIGLU_SLOPE, Activation
from forkwright.kernels.triton.launch import TILE_ELEMENTS, launch, tile_height

_SWIGLU_LIMIT = tl.constexpr(SWIGLU_LIMIT)
_SWIGLU_SLOPE = tl.constexpr(SWIGLU_SLOPE)


def norm(rows: Tensor, weight: Tensor, epsilon: float, size: int) -> Tensor:
    """Normalize each `size` columns."""
    out, count, block = torch.empty_like(rows), rows.numel() // size, triton.next_power_of_2(size)
    height = tile_height(block)
    arguments = rows, weight, out, count, float(epsilon), len(weight) // size, size, height, block
    launch(_norm, (triton.cdiv(count, height),), *arguments, warps=8 if block > 2048 else 4)
    return out


@triton.jit(do_not_specialize=["count"])
def _norm(
    rows: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    epsilon: float,
    row_groups: tl.constexpr,
    size: tl.constexpr,
    height: tl.constexpr,
    block: tl.constexpr,
) -> None:
    group = tl.program_id(0) * height + tl.arange(0, height)[:, None]
    column = tl.arange(0, block)[None, :]
    inside = (group < count) & (column < size)
    indices = group.to(tl.int64) * size + column
    normed = _normalize(tl.load(rows + indices, inside, 0.0), size, epsilon)
    tl.store(out + indices, normed * tl.load(weight + group % row_groups * size + column, inside), inside)


def norm_heads(
    projected: Tensor, weights: Sequence[Tensor], epsilon: float, heads: int, kv_heads: int
) -> None:
    """Normalize in place a row's `heads` queries and then, as far as `weights` go, its keys and values."""
    (rows, width), size = projected.shape, len(weights[0])
    normed_heads = min(heads + kv_heads * (len(weights) - 1), width // size)
    count, block = rows * normed_heads, triton.next_power_of_2(size)
    height = tile_height(block)
    sizes = width, heads, kv_heads, normed_heads, size, height, block
    launch(
        _norm_heads, (triton.cdiv(count, height),), projected, tuple(weights), count, float(epsilon), *sizes
    )


@triton.jit(do_not_specialize=["count"])
def _norm_heads(
    projected: tl.tensor,
    weights: tl.tuple,
    count: tl.tensor,
    epsilon: float,
    width: tl.constexpr,
    heads: tl.constexpr,
    kv_heads: tl.constexpr,
    normed_heads: tl.constexpr,
    size: tl.constexpr,
    height: tl.constexpr,
    block: tl.constexpr,
) -> None:
    number = tl.program_id(0) * height + tl.arange(0, height)[:, None]
    head, dimension = number % normed_heads, tl.arange(0, block)[None, :]
    weight = tl.broadcast_to(tl.load(weights[0] + dimension, dimension < size), [height, block])
    for part in tl.static_range(1, len(weights)):
        own = tl.load(weights[part] + dimension, dimension < size)
        weight = tl.where(head >= heads + (part - 1) * kv_heads, own, weight)
    inside = (number < count) & (dimension < size)
    pointers = projected + (number // normed_heads).to(tl.int64) * width + head * size + dimension
    tl.store(pointers, _normalize(tl.load(pointers, inside, 0.0), size, epsilon) * weight, inside)


@triton.jit
def _normalize(tile: tl.tensor, size: tl.constexpr, epsilon: float) -> tl.tensor:
    tile = tile.to(tl.float32)
    return tile * tl.rsqrt(tl.sum(tile * tile, 1) / size + epsilon)[:, None]


def multiply(rows: Tensor, gates: Tensor, activation: Activation) -> Tensor:
    """`activation(gates) * rows`. Either may be some columns of a wider tensor."""
    count, width = rows.shape
    out, block = rows.new_empty(count, width), min(triton.next_power_of_2(width), TILE_ELEMENTS)
    height = tile_height(block)
    grid = (triton.cdiv(count, height), triton.cdiv(width, block))
    strides = rows.stride(0), gates.stride(0), int(gates.shape[1] > 1)
    launch(_gate, grid, rows, gates, out, count, width, *strides, activation.name, height, block)
    return out


@triton.jit(do_not_specialize=["count"])
def _gate(
    rows: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    width: tl.constexpr,
    row_stride: tl.constexpr,
    gate_stride: tl.constexpr,
    gate_column_stride: tl.constexpr,
    activation: tl.constexpr,
    height: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * height + tl.arange(0, height)).to(tl.int64)[:, None]
    column = tl.program_id(1) * block + tl.arange(0, block)[None, :]
    inside = (row < count) & (column < width)
    gate = tl.load(gates + row * gate_stride + column * gate_column_stride, inside, 0.0).to(tl.float32)
    up = tl.load(rows + row * row_stride + column, inside, 0.0).to(tl.float32)
    if activation == "CLAMPED_SWIGLU":
        up = tl.clamp(up, -_SWIGLU_LIMIT, _SWIGLU_LIMIT, tl.PropagateNan.ALL) + 1
    tl.store(out + row * width + column, activate(gate, activation) * up, inside)


@triton.jit
def activate(numbers: tl.tensor, activation: tl.constexpr) -> tl.tensor:
    """`activation` is the name of an `Activation`. A NaN stays one, so that its row's request fails."""
    if activation == "SILU":
        numbers *= tl.sigmoid(numbers)
    elif activation == "GELU_TANH":
        # GELU's (1 + tanh(x)) / 2 is the sigmoid of 2x, and its constant here is 2 * sqrt(2 / pi).
        numbers *= tl.sigmoid(1.5957691216057308 * (numbers + 0.044715 * numbers * numbers * numbers))
    elif activation == "SIGMOID":
        numbers = tl.sigmoid(numbers)
    elif activation == "RELU":
        numbers = tl.where(numbers < 0, 0.0, numbers)
    elif activation == "CLAMPED_SWIGLU":
        numbers = tl.where(numbers > _SWIGLU_LIMIT, _SWIGLU_LIMIT, numbers)
        numbers *= tl.sigmoid(numbers * _SWIGLU_SLOPE)
    else:
        tl.static_assert(activation == "IDENTITY")
    return numbers
