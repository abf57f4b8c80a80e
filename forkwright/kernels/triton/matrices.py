"""Weights on the device. Dense ones are left to torch; integers are widened tile by tile, in registers."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from forkwright.kernels.quantization import GROUP, QuantizedWeight
from forkwright.kernels.triton.launch import launch

_LEAST_GROUP = tl.constexpr(GROUP)


@dataclass(frozen=True)
class DenseMatrix:
    weight: Tensor
    bias: Tensor | None

    @property
    def outputs(self) -> int:
        return len(self.weight)

    def multiply(self, rows: Tensor, residual: Tensor | None = None) -> Tensor:
        if residual is None:
            return functional.linear(rows, self.weight, self.bias)
        return torch.addmm(residual if self.bias is None else residual + self.bias, rows, self.weight.T)

    def lines(self, numbers: Tensor, dtype: torch.dtype) -> Tensor:
        return self.weight.index_select(0, numbers).to(dtype)


class Tile(NamedTuple):
    rows: tl.constexpr
    outputs: tl.constexpr
    inputs: tl.constexpr


@dataclass(frozen=True)
class QuantizedMatrix:
    """`QuantizedWeight` of any multiple of `GROUP` inputs."""

    integers: Tensor
    """One to an int8, or two to a uint8 with the earlier in the low bits."""
    scales: Tensor
    offsets: Tensor | None
    inputs: int
    """Without the padding that fills the last group."""
    bias: Tensor | None
    order: Tensor | None

    @classmethod
    def pack(cls, groups: QuantizedWeight, bias: Tensor | None) -> "QuantizedMatrix":
        inputs = groups.shape[1]
        integers = functional.pad(groups.integers, (0, -inputs % GROUP))
        if groups.bits == 4:
            integers = integers[:, ::2].to(torch.uint8) | integers[:, 1::2].to(torch.uint8) << 4
        numbers = torch.stack([part for part in (groups.scales, groups.offsets) if part is not None])
        # Many checkpoints have wider groups, whose numbers need be kept and read only once.
        while numbers.shape[2] % 2 == 0 and torch.equal(numbers[..., ::2], numbers[..., 1::2]):
            numbers = numbers[..., ::2]
        scales, *offsets = (part.clone(memory_format=torch.contiguous_format) for part in numbers)
        return cls(integers.contiguous(), scales, offsets[0] if offsets else None, inputs, bias, groups.order)

    @property
    def outputs(self) -> int:
        return len(self.integers)

    def multiply(self, rows: Tensor, residual: Tensor | None = None) -> Tensor:
        if self.order is not None:
            rows = rows.index_select(1, self.order)
        out = rows.new_empty(len(rows), self.outputs)
        # With few rows, narrow tiles make enough programs to keep the memory busy.
        height, width, depth = (16, 32, 128) if len(rows) <= 16 else (64, 64, 64)
        groups = self.scales.shape[1]
        group = self.integers.shape[1] * (2 if self.integers.dtype == torch.uint8 else 1) // groups
        weights = QuantizedArguments(
            self.integers, self.scales, self.offsets, *map(tl.constexpr, (self.outputs, groups, group))
        )
        tile = Tile(*map(tl.constexpr, (height, width, depth)))
        grid = (triton.cdiv(len(rows), height), triton.cdiv(self.outputs, width))
        launch(_multiply, grid, rows, len(rows), weights, self.bias, residual, out, self.inputs, tile)
        return out

    def lines(self, numbers: Tensor, dtype: torch.dtype) -> Tensor:
        integers = self.integers.index_select(0, numbers)
        if integers.dtype == torch.uint8:
            integers = torch.stack([integers & 15, integers >> 4], dim=-1)
        lines = integers.view(len(numbers), self.scales.shape[1], -1).float()
        lines *= self.scales.index_select(0, numbers)[..., None]
        if self.offsets is not None:
            lines += self.offsets.index_select(0, numbers)[..., None]
        return lines.flatten(1)[:, : self.inputs].to(dtype).contiguous()


class QuantizedArguments(NamedTuple):
    integers: tl.tensor
    scales: tl.tensor
    offsets: tl.tensor
    outputs: tl.constexpr
    groups: tl.constexpr
    group_size: tl.constexpr


@triton.jit(do_not_specialize=["row_count"])
def _multiply(
    rows: tl.tensor,
    row_count: tl.tensor,
    weights: QuantizedArguments,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    inputs: tl.constexpr,
    tile: Tile,
) -> None:
    row = (tl.program_id(0) * tile.rows + tl.arange(0, tile.rows)).to(tl.int64)[:, None]
    output = (tl.program_id(1) * tile.outputs + tl.arange(0, tile.outputs)).to(tl.int64)
    sums = tl.full([tile.rows, tile.outputs], 0.0, tl.float32)
    for first in range(0, inputs, tile.inputs):
        column = first + tl.arange(0, tile.inputs)[None, :]
        block = tl.load(rows + row * inputs + column, (row < row_count) & (column < inputs), 0.0)
        widened = _widen(weights, output[:, None], first, tile).to(block.dtype)
        sums = tl.dot(block, tl.trans(widened), sums, input_precision="ieee")
    places = row * weights.outputs + output[None, :]
    inside = (row < row_count) & (output[None, :] < weights.outputs)
    if bias is not None:
        sums += tl.load(bias + output, output < weights.outputs, 0.0).to(tl.float32)[None, :]
    if residual is not None:
        sums += tl.load(residual + places, inside, 0.0).to(tl.float32)
    tl.store(out + places, sums, inside)


@triton.jit
def _widen(weights: QuantizedArguments, output: tl.tensor, first: tl.tensor, tile: Tile) -> tl.tensor:
    """A tile of weights, outputs by inputs, from input `first` on."""
    is_packed: tl.constexpr = weights.integers.dtype.element_ty == tl.uint8
    to_a_byte: tl.constexpr = 2 if is_packed else 1
    line_bytes: tl.constexpr = weights.groups * weights.group_size // to_a_byte
    runs: tl.constexpr = tile.inputs // _LEAST_GROUP
    live = output < weights.outputs
    byte = first // to_a_byte + tl.arange(0, tile.inputs // to_a_byte)[None, :]
    integers = tl.load(weights.integers + output * line_bytes + byte, live & (byte < line_bytes), 0)
    if is_packed:
        integers = tl.join(integers & 15, integers >> 4)
    widened = tl.reshape(integers, [tile.outputs, runs, _LEAST_GROUP]).to(tl.float32)

    group = (first // _LEAST_GROUP + tl.arange(0, runs)[None, :]) // (weights.group_size // _LEAST_GROUP)
    places = output * weights.groups + group
    inside = live & (group < weights.groups)
    widened *= tl.load(weights.scales + places, inside, 0.0).to(tl.float32)[:, :, None]
    if weights.offsets is not None:
        widened += tl.load(weights.offsets + places, inside, 0.0).to(tl.float32)[:, :, None]
    return tl.reshape(widened, [tile.outputs, tile.inputs])
