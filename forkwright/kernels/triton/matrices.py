"""Weight matrices on the GPU. Dense matmuls use torch, and quantized ones dequantize tiles in registers."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from forkwright.kernels.number_formats import GROUP
from forkwright.kernels.quantization import QuantizedWeight, nibbles, scale_bytes
from forkwright.kernels.triton.launch import launch

_RUN = tl.constexpr(GROUP)
"""How many consecutive inputs load their scale together, unless groups are narrower."""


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

    def lines(self, indices: Tensor, dtype: torch.dtype) -> Tensor:
        return self.weight.index_select(0, indices).to(dtype)


class Tile(NamedTuple):
    rows: tl.constexpr
    outputs: tl.constexpr
    inputs: tl.constexpr


@dataclass(frozen=True)
class QuantizedMatrix:
    """A `QuantizedWeight` packed for the GPU. Its group size may be any multiple of the weight's."""

    integers: Tensor
    """One weight per int8, or two per uint8 with the first in the low bits."""
    scales: Tensor
    """For FP4, these are `scale_bytes`, since many GPUs have no FP8 type."""
    offsets: Tensor | None
    global_scales: Tensor | None
    inputs: int
    """The number of inputs, without the padding that fills the last group."""
    bias: Tensor | None
    order: Tensor | None

    @classmethod
    def pack(cls, weight: QuantizedWeight, bias: Tensor | None) -> "QuantizedMatrix":
        inputs = weight.shape[1]
        integers = functional.pad(
            nibbles(weight) if weight.bits == 4 else weight.integers, (0, -inputs % weight.group)
        )
        if weight.bits == 4:
            integers = integers[:, ::2] | integers[:, 1::2] << 4
        numbers = scale_bytes(weight) if weight.fp4 else weight.scales, weight.offsets
        parameters = torch.stack([part for part in numbers if part is not None])
        # Many checkpoints have wider groups, so their repeated scales and offsets are stored only once.
        while parameters.shape[2] % 2 == 0 and torch.equal(parameters[..., ::2], parameters[..., 1::2]):
            parameters = parameters[..., ::2]
        scales, *offsets = (part.clone(memory_format=torch.contiguous_format) for part in parameters)
        first_offsets = offsets[0] if offsets else None
        return cls(
            integers.contiguous(), scales, first_offsets, weight.global_scales, inputs, bias, weight.order
        )

    @property
    def outputs(self) -> int:
        return len(self.integers)

    def multiply(self, rows: Tensor, residual: Tensor | None = None) -> Tensor:
        if self.order is not None:
            rows = rows.index_select(1, self.order)
        out = rows.new_empty(len(rows), self.outputs)
        # With few rows, narrow tiles give enough programs to saturate the memory bandwidth.
        height, width, depth = (16, 32, 128) if len(rows) <= 16 else (64, 64, 64)
        groups = self.scales.shape[1]
        group = self.integers.shape[1] * (2 if self.integers.dtype == torch.uint8 else 1) // groups
        weights = QuantizedArguments(
            self.integers,
            self.scales,
            self.offsets,
            self.global_scales,
            *map(tl.constexpr, (self.outputs, groups, group)),
        )
        tile = Tile(*map(tl.constexpr, (height, width, depth)))
        grid = (triton.cdiv(len(rows), height), triton.cdiv(self.outputs, width))
        launch(_multiply, grid, rows, len(rows), weights, self.bias, residual, out, self.inputs, tile)
        return out

    def lines(self, indices: Tensor, dtype: torch.dtype) -> Tensor:
        integers = self.integers.index_select(0, indices)
        if integers.dtype == torch.uint8:
            integers = torch.stack([integers & 15, integers >> 4], dim=-1)
        scales = self.scales.index_select(0, indices)
        if scales.dtype == torch.uint8:
            # E2M1's bits, placed in a float16, are its value over 2**14. The integers are twice that value.
            codes = integers.short()
            integers = ((codes & 7) << 9 | (codes & 8) << 12).view(torch.float16).float() * 2**15
            scales = self._fp4_scales(scales, indices)
        rows = integers.view(len(indices), self.scales.shape[1], -1).float()
        rows *= scales[..., None]
        if self.offsets is not None:
            rows += self.offsets.index_select(0, indices)[..., None]
        return rows.flatten(1)[:, : self.inputs].to(dtype).contiguous()

    def _fp4_scales(self, octets: Tensor, indices: Tensor) -> Tensor:
        if self.global_scales is None:
            return (octets.int() << 23).view(torch.float32)
        return octets.view(torch.float8_e4m3fn).float() * self.global_scales.index_select(0, indices)


class QuantizedArguments(NamedTuple):
    integers: tl.tensor
    scales: tl.tensor
    offsets: tl.tensor
    global_scales: tl.tensor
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
        dequantized = _dequantize(weights, output[:, None], first, tile).to(block.dtype)
        sums = tl.dot(block, tl.trans(dequantized), sums, input_precision="ieee")
    indices = row * weights.outputs + output[None, :]
    inside = (row < row_count) & (output[None, :] < weights.outputs)
    if weights.global_scales is not None:
        # Applied to the sums, so that the dequantized tiles are exact in 16 bits.
        sums *= tl.load(weights.global_scales + output, output < weights.outputs, 0.0)[None, :]
    if bias is not None:
        sums += tl.load(bias + output, output < weights.outputs, 0.0).to(tl.float32)[None, :]
    if residual is not None:
        sums += tl.load(residual + indices, inside, 0.0).to(tl.float32)
    tl.store(out + indices, sums, inside)


@triton.jit
def _dequantize(weights: QuantizedArguments, output: tl.tensor, first: tl.tensor, tile: Tile) -> tl.tensor:
    """Dequantize a tile of weights, outputs by inputs, starting at input `first`."""
    is_packed: tl.constexpr = weights.integers.dtype.element_ty == tl.uint8
    per_byte: tl.constexpr = 2 if is_packed else 1
    row_bytes: tl.constexpr = weights.groups * weights.group_size // per_byte
    run: tl.constexpr = _RUN if weights.group_size % _RUN == 0 else _RUN // 2
    runs: tl.constexpr = tile.inputs // run
    live = output < weights.outputs
    byte = first // per_byte + tl.arange(0, tile.inputs // per_byte)[None, :]
    integers = tl.load(weights.integers + output * row_bytes + byte, live & (byte < row_bytes), 0)
    if is_packed:
        integers = tl.join(integers & 15, integers >> 4)
    dequantized = tl.reshape(integers, [tile.outputs, runs, run])

    group = (first // run + tl.arange(0, runs)[None, :]) // (weights.group_size // run)
    indices = output * weights.groups + group
    inside = live & (group < weights.groups)
    scales = tl.load(weights.scales + indices, inside, 0)
    if weights.scales.dtype.element_ty == tl.uint8:
        dequantized = _small_float(dequantized, 2, 1) * 2
        if weights.global_scales is None:
            scales = (scales.to(tl.uint32) << 23).to(tl.float32, bitcast=True)
        else:
            scales = _small_float(scales, 4, 3)
    dequantized = dequantized.to(tl.float32) * scales.to(tl.float32)[:, :, None]
    if weights.offsets is not None:
        dequantized += tl.load(weights.offsets + indices, inside, 0.0).to(tl.float32)[:, :, None]
    return tl.reshape(dequantized, [tile.outputs, tile.inputs])


@triton.jit
def _small_float(codes: tl.tensor, exponent_bits: tl.constexpr, mantissa_bits: tl.constexpr) -> tl.tensor:
    """Decode E2M1 or E4M3: move each field to its place in a float16, and correct the exponent's bias."""
    width: tl.constexpr = exponent_bits + mantissa_bits
    correction: tl.constexpr = 2.0 ** (16 - 2 ** (exponent_bits - 1))
    words = codes.to(tl.uint16)
    words = (words >> width << 15) | ((words & (2**width - 1)) << (10 - mantissa_bits))
    return words.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * correction
