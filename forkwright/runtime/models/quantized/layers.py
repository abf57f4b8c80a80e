"""Converts a layer's AWQ, GPTQ, FP8, FP4 or compressed-tensors tensors into a `QuantizedWeight`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from forkwright.kernels.number_formats import GROUP, NARROW_GROUP
from forkwright.kernels.quantization import QuantizedWeight, mxfp4, nvfp4, quantize

_EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)
"""Scales of these types are powers of two, stored as their exponents plus 127."""

_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
"""Which nibble of a word holds each of its eight outputs."""


@dataclass(frozen=True)
class Scheme(ABC):
    sizes: tuple[int, ...]
    """The config's group and block sizes. They may vary by layer, so the scales' shape selects one."""

    markers: ClassVar[tuple[str, ...]]
    """A layer is quantized if it has one of these tensors."""
    parts: ClassVar[tuple[str, ...]]

    @abstractmethod
    def convert(self, parts: Mapping[str, Tensor]) -> QuantizedWeight: ...

    def _group_index(self, length: int, count: int) -> Tensor:
        """The group of each of `length` inputs or outputs, given that there are `count` groups."""
        fitting = [size for size in (*self.sizes, length, 1) if -(-length // size) == count]
        if not fitting:
            raise ValueError(f"{length} weights have {count} scales")
        return torch.arange(length) // min(fitting, key=lambda size: length % size)


class Awq(Scheme):
    markers = ("qweight",)
    parts = ("qzeros", "scales")

    def convert(self, parts: Mapping[str, Tensor]) -> QuantizedWeight:
        integers, zeros = (
            torch.unflatten(_unpack(parts[name], 4), 1, (-1, 8))[..., _AWQ_ORDER].flatten(1).T
            for name in ("qweight", "qzeros")
        )
        scales = parts["scales"].T
        return _quantized_weight(
            integers, 4, scales, zeros, self._group_index(integers.shape[1], scales.shape[1])
        )


@dataclass(frozen=True)
class Gptq(Scheme):
    has_v1_zeros: bool
    """GPTQ v1 subtracts 1 from each packed zero point, so a zero point of 0 borrows from the next field."""

    markers = ("qweight",)
    parts = ("qzeros", "scales", "g_idx")

    def convert(self, parts: Mapping[str, Tensor]) -> QuantizedWeight:
        scales, words = parts["scales"].T, parts["qzeros"]
        bits = 32 * words.shape[1] // len(scales)
        ones = 0x11111111 if bits == 4 else 0x01010101
        zeros = _unpack(words + ones if self.has_v1_zeros else words, bits).T
        integers = _unpack(parts["qweight"].T, bits)
        groups = parts["g_idx"] if "g_idx" in parts else self._group_index(integers.shape[1], scales.shape[1])
        return _quantized_weight(integers, bits, scales, zeros, groups)


class Scaled(Scheme):
    """compressed-tensors, ModelOpt, FP8 and FP4: a scale for a tensor, an output, a group or a block.

    A checkpoint may mix these, so each layer's format follows from the types of its tensors.
    """

    markers = ("weight_scale", "weight_scale_inv")
    parts = (
        *("weight", "weight_packed", "weight_shape", "weight_zero_point", "weight_g_idx"),
        *("weight_scale_2", "weight_global_scale"),
    )

    def convert(self, parts: Mapping[str, Tensor]) -> QuantizedWeight:
        scales = next(parts[marker] for marker in self.markers if marker in parts)
        weight = parts["weight_packed" if "weight_packed" in parts else "weight"]
        # DeepSeek stores pairs of 4-bit floats as int8.
        is_pairs = weight.dtype == torch.int8 and scales.dtype in _EXPONENTS
        if is_pairs or weight.dtype in (torch.uint8, torch.float4_e2m1fn_x2):
            _refuse_parts(parts, "weight_zero_point", "weight_g_idx")
            return self._fp4(_split_nibbles(weight.view(torch.uint8)), scales, _global_scale(parts))
        _refuse_parts(parts, "weight_scale_2", "weight_global_scale")
        return self._integers_or_fp8(parts, _scale_grid(scales))

    def _fp4(self, codes: Tensor, scales: Tensor, global_scale: float | None) -> QuantizedWeight:
        if global_scale is None and scales.dtype in _EXPONENTS:
            return mxfp4(codes, self._fp4_scales(codes, scales, GROUP))
        if global_scale is not None and scales.dtype == torch.float8_e4m3fn:
            return nvfp4(codes, self._fp4_scales(codes, scales, NARROW_GROUP), global_scale)
        second = "no" if global_scale is None else "a"
        raise ValueError(
            f"4-bit weights with {scales.dtype} scales and {second} global scale are neither MXFP4 nor NVFP4"
        )

    def _fp4_scales(self, codes: Tensor, scales: Tensor, group: int) -> Tensor:
        """A scale for every `group` inputs, although the config's groups may be wider."""
        outputs, inputs = codes.shape
        for size in (group, *self.sizes):
            if size % group == 0 and scales.shape == (outputs, inputs / size):
                return _scale_grid(scales).repeat_interleave(size // group, 1)
        raise ValueError(f"{outputs} by {inputs} weights have scales of shape {tuple(scales.shape)}")

    def _integers_or_fp8(self, parts: Mapping[str, Tensor], scales: Tensor) -> QuantizedWeight:
        values, bits = self._values(parts)
        row_groups = self._group_index(len(values), len(scales))
        groups = parts.get("weight_g_idx")
        if groups is None or (groups == -1).all():
            groups = self._group_index(values.shape[1], scales.shape[1])
        if values.is_floating_point():
            return quantize(values.float().mul_(scales[row_groups][:, groups]), "int8")
        return _quantized_weight(
            values, bits, scales[row_groups], self._zeros(parts, scales, bits)[row_groups], groups
        )

    def _values(self, parts: Mapping[str, Tensor]) -> tuple[Tensor, int]:
        """Return the weights, as FP8 or unsigned integers, and their bit width."""
        if "weight_packed" in parts:
            words, (_, inputs) = parts["weight_packed"], parts["weight_shape"].tolist()
            bits = 4 if words.shape[1] == -(-inputs // 8) else 8
            return _unpack(words, bits)[:, :inputs], bits
        weight = parts["weight"]
        if weight.dtype not in (torch.int8, torch.float8_e4m3fn, torch.float8_e5m2):
            raise ValueError(f"a weight with a scale is {weight.dtype}")
        return (weight if weight.is_floating_point() else weight.view(torch.uint8) ^ 128), 8

    def _zeros(self, parts: Mapping[str, Tensor], scales: Tensor, bits: int) -> Tensor:
        zeros = parts.get("weight_zero_point", torch.zeros_like(scales))
        if zeros.dtype == torch.int32:
            return _unpack(zeros.T, bits).T[: len(scales)]
        return zeros.float().reshape(scales.shape) + (1 << bits - 1)


def _scale_grid(scales: Tensor) -> Tensor:
    """Scales in float32, as groups of outputs by groups of inputs."""
    if scales.dtype in _EXPONENTS:
        scales = scales.view(torch.float8_e8m0fnu)
    if scales.dim() == 4:
        # ModelOpt keeps the axes that it reduced each block over.
        scales = scales.squeeze((1, 3))
    if scales.dim() > 2 or not scales.is_floating_point():
        raise ValueError(f"its scales are {scales.dtype} of shape {tuple(scales.shape)}")
    return scales.float() if scales.dim() == 2 else scales.float().reshape(-1, 1)


def _global_scale(parts: Mapping[str, Tensor]) -> float | None:
    """ModelOpt multiplies by its global scale, and compressed-tensors divides."""
    if "weight_global_scale" in parts:
        return 1 / parts["weight_global_scale"].item()
    return parts["weight_scale_2"].item() if "weight_scale_2" in parts else None


def _refuse_parts(parts: Mapping[str, Tensor], *names: str) -> None:
    if present := [name for name in names if name in parts]:
        raise ValueError(f"weights of this type cannot have a {present[0]}")


def _split_nibbles(octets: Tensor) -> Tensor:
    return torch.stack([octets & 15, octets >> 4], dim=-1).flatten(1)


def _unpack(words: Tensor, bits: int) -> Tensor:
    """Unpack each row's int32 words into unsigned integers of `bits` bits, lowest bits first."""
    if words.dtype != torch.int32 or bits not in (4, 8):
        raise ValueError(f"fields of {bits} bits are packed in {words.dtype}")
    octets = words.flatten().view(torch.uint8).view(len(words), -1)
    return octets if bits == 8 else _split_nibbles(octets)


def _quantized_weight(
    integers: Tensor, bits: int, scales: Tensor, zeros: Tensor, groups: Tensor
) -> QuantizedWeight:
    """For weights that are `scale * (integer - zero)`. `groups` gives the group of each input."""
    if zeros.shape != scales.shape or (len(scales), len(groups)) != integers.shape or groups.min() < 0:
        shapes = [tuple(part.shape) for part in (integers, scales, zeros, groups)]
        raise ValueError(f"its integers, scales, zero points and group numbers have shapes {shapes}")
    scales, zeros = scales.float(), zeros.float()
    sorted_index, order = groups.sort(stable=True)
    blocks = sorted_index[::GROUP]
    if not torch.equal(blocks.repeat_interleave(GROUP), sorted_index):
        return quantize((integers - zeros[:, groups]) * scales[:, groups], "int8")
    if bits == 8:
        integers, zeros = integers ^ 128, zeros - 128
    offsets = (-zeros * scales)[:, blocks].half() if bits == 4 or zeros.any() else None
    if torch.equal(sorted_index, groups):
        return QuantizedWeight(
            integers.contiguous().view(torch.int8), scales[:, blocks].half(), offsets, bits
        )
    return QuantizedWeight(
        integers[:, order].view(torch.int8), scales[:, blocks].half(), offsets, bits, order
    )
