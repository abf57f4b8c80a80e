"""Weight matrices on the GPU. Dense matmuls use torch, and quantized ones dequantize tiles in registers."""

from dataclasses import dataclass

import torch
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from forkwright.kernels.quantization import QuantizedWeight, nibbles, scale_bytes
from forkwright.kernels.triton.products import WeightArguments, multiply


@dataclass(frozen=True)
class DenseMatrix:
    weight: Tensor
    bias: Tensor | None

    @property
    def outputs(self) -> int:
        return len(self.weight)

    @property
    def arguments(self) -> WeightArguments:
        sizes = map(tl.constexpr, (self.weight.shape[1], 0, 0))
        return WeightArguments(self.weight, None, None, None, self.bias, *sizes)

    def reordered(self, rows: Tensor) -> Tensor:
        return rows

    def multiply(self, rows: Tensor, residual: Tensor | None = None) -> Tensor:
        if residual is None:
            return functional.linear(rows, self.weight, self.bias)
        return torch.addmm(residual if self.bias is None else residual + self.bias, rows, self.weight.T)

    def lines(self, indices: Tensor, dtype: torch.dtype) -> Tensor:
        return self.weight.index_select(0, indices).to(dtype)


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

    @property
    def arguments(self) -> WeightArguments:
        groups = self.scales.shape[1]
        group = self.integers.shape[1] * (2 if self.integers.dtype == torch.uint8 else 1) // groups
        sizes = map(tl.constexpr, (self.inputs, groups, group))
        return WeightArguments(
            self.integers, self.scales, self.offsets, self.global_scales, self.bias, *sizes
        )

    def reordered(self, rows: Tensor) -> Tensor:
        return rows if self.order is None else rows.index_select(1, self.order)

    def multiply(self, rows: Tensor, residual: Tensor | None = None) -> Tensor:
        return multiply(self.reordered(rows), self.arguments, self.outputs, residual)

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


Matrix = DenseMatrix | QuantizedMatrix
