"""Group-wise quantization of weights to int16, int8 and int4, and weights that come as 4-bit floats.

A weight is `scale * integer + offset`, with a scale and an offset for each group of consecutive inputs. Every
quantized checkpoint format is converted to this form as it loads.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from forkwright.kernels.number_formats import (
    E2M1_DOUBLED,
    GROUP,
    INT16_GROUP,
    INT16_ROW_LENGTH,
    INT16_WEIGHT_LENGTH,
    NARROW_GROUP,
)

_FITTING_ROUNDS = 3

_WEIGHTS_AT_ONCE = 2**22
"""How many weights are quantized at a time, since that takes several float32 copies of them."""


@dataclass(frozen=True)
class QuantizedWeight:
    integers: Tensor
    """Outputs by inputs."""
    scales: Tensor
    """Outputs by groups, in 16 bits, as are the offsets."""
    offsets: Tensor | None = None
    bits: int = 8
    """With 4 or 5 bits, the integers are unsigned and there are offsets. Otherwise they are signed."""
    order: Tensor | None = None
    """Which input each column of `integers` multiplies, where groups are not of consecutive inputs."""
    fp4: Literal["mxfp4", "nvfp4"] | None = None
    """If set, the integers are in `E2M1_DOUBLED`. MXFP4's scales are powers of two, and NVFP4's fit FP8."""
    global_scales: Tensor | None = None
    """NVFP4's second scale, in float32. It is outputs by 1, since fused layers each bring their own."""
    super_scales: Tensor | None = None
    """For a K-quant, outputs by super-groups by 2: what its scales, and its offsets, are small multiples of.

    They change no weight, but let a back end store scales in a byte each.
    """

    @property
    def group(self) -> int:
        """How many inputs share a scale. The last group may have fewer."""
        if self.fp4 == "nvfp4" or self.bits == 6:
            return NARROW_GROUP
        return INT16_GROUP if self.bits == 16 else GROUP

    @property
    def shape(self) -> torch.Size:
        return self.integers.shape

    def to(self, device: torch.device) -> "QuantizedWeight":
        """A copy on `device`, which keeps no memory-mapped file or larger tensor alive."""
        moved = join_groups(lambda part: part.to(device, copy=True), self)
        return moved if self.order is None else replace(moved, order=self.order.to(device))


Weight = Tensor | QuantizedWeight
"""Outputs by inputs."""


def join_groups(arrange: Callable[..., Tensor], *parts: QuantizedWeight) -> QuantizedWeight:
    """Apply `arrange` to the parts' tensors. Their `order`, `group` and `fp4` must agree."""
    offsets = None
    if any(part.offsets is not None for part in parts):
        offsets = arrange(
            *(torch.zeros_like(part.scales) if part.offsets is None else part.offsets for part in parts)
        )

    def if_all_have(tensors: list[Tensor | None]) -> Tensor | None:
        return None if any(each is None for each in tensors) else arrange(*tensors)

    return replace(
        parts[0],
        integers=arrange(*(part.integers for part in parts)),
        scales=arrange(*(part.scales for part in parts)),
        offsets=offsets,
        bits=max(part.bits for part in parts),
        global_scales=if_all_have([part.global_scales for part in parts]),
        super_scales=if_all_have([part.super_scales for part in parts]),
    )


def dense(weight: Weight) -> Tensor:
    """Dequantize to float32. An unquantized weight is returned as it is."""
    if isinstance(weight, Tensor):
        return weight
    groups = _pad(weight.integers, weight.group).view(len(weight.integers), -1, weight.group)
    scales = weight.scales.float() if weight.global_scales is None else weight.scales * weight.global_scales
    floats = groups * scales[..., None]
    if weight.offsets is not None:
        floats += weight.offsets[..., None]
    floats = floats.flatten(1)[:, : weight.shape[1]]
    return floats if weight.order is None else floats[:, weight.order.argsort()]


def mxfp4(codes: Tensor, scales: Tensor) -> QuantizedWeight:
    """From a uint8 E2M1 code for each weight, and a power of two for each group."""
    # Unlike float16, bfloat16 has the whole range of these scales.
    return QuantizedWeight(_doubled(codes), scales.bfloat16() / 2, bits=4, fp4="mxfp4")


def nvfp4(codes: Tensor, scales: Tensor, global_scale: float) -> QuantizedWeight:
    """From a uint8 E2M1 code for each weight, and an FP8 (E4M3) scale for each group."""
    global_scales = torch.full((len(codes), 1), global_scale / 2, dtype=torch.float32)
    return QuantizedWeight(
        _doubled(codes), scales.bfloat16(), bits=4, fp4="nvfp4", global_scales=global_scales
    )


def nibbles(weight: QuantizedWeight) -> Tensor:
    """The four bits to store for each weight, as uint8: an int4 itself, or an E2M1 code."""
    if not weight.fp4:
        return weight.integers.to(torch.uint8)
    sizes = weight.integers.abs()
    # Sizes up to 4 are their own codes. The codes of 6, 8 and 12 are 5, 6 and 7.
    codes = torch.minimum(sizes, (sizes >> 1) + 2).clamp_(max=7)
    return (codes | weight.integers >> 4 & 8).view(torch.uint8)


def scale_bytes(weight: QuantizedWeight) -> Tensor:
    """FP4's scales as uint8: float32 exponents for MXFP4, and the bits of E4M3 for NVFP4."""
    if weight.fp4 == "mxfp4":
        return (weight.scales.view(torch.int16) >> 7).to(torch.uint8)
    return weight.scales.to(torch.float8_e4m3fn).view(torch.uint8)


def quantize(weight: Weight, kind: str) -> QuantizedWeight:
    """Round to "int8" or "int4", unless the weights are that small already."""
    bits, quantizer = {"int8": (8, quantize_int8), "int4": (4, quantize_int4)}[kind]
    if isinstance(weight, QuantizedWeight) and weight.bits <= bits:
        return weight
    inputs = weight.shape[1]
    slices = torch.split(dense(weight), max(_WEIGHTS_AT_ONCE // inputs, 1))
    quantized = join_groups(
        lambda *parts: torch.cat(parts), *(quantizer(_pad(part, GROUP)) for part in slices)
    )
    return replace(quantized, integers=quantized.integers[:, :inputs])


def quantize_int16(weight: Tensor) -> QuantizedWeight:
    """Scales are powers of two, so a bfloat16 weight stays exact unless it is far smaller than its group."""
    groups = weight.to(torch.float32, copy=True).reshape(len(weight), -1, INT16_GROUP)
    lengths, peaks = groups.norm(dim=-1, keepdim=True), groups.abs().amax(-1, keepdim=True)
    least = torch.maximum(lengths / INT16_WEIGHT_LENGTH, peaks / INT16_ROW_LENGTH)
    scales = least.clamp_(min=2.0**-60).log2_().ceil_().exp2_()
    return QuantizedWeight(
        groups.mul_(1 / scales).round_().flatten(1).to(torch.int16), scales[..., 0].bfloat16(), bits=16
    )


def quantize_int8(weight: Tensor) -> QuantizedWeight:
    """Integers from -127 to 127, without offsets."""
    groups = weight.float().reshape(len(weight), -1, GROUP)
    scales = (groups.abs().amax(-1, keepdim=True) / 127).half()
    integers = _nearest(groups, scales.float(), -127, 127)
    return QuantizedWeight(integers.flatten(1).to(torch.int8), scales[..., 0])


def quantize_int4(weight: Tensor) -> QuantizedWeight:
    """Integers from 0 to 15. Starting from each group's range, rounding alternates with least squares."""
    groups = weight.float().reshape(len(weight), -1, GROUP)
    offsets, mean = groups.amin(-1, keepdim=True), groups.mean(-1, keepdim=True)
    scales = (groups.amax(-1, keepdim=True) - offsets) / 15
    for _ in range(_FITTING_ROUNDS):
        integers = _nearest(groups - offsets, scales, 0, 15)
        middle = integers.mean(-1, keepdim=True)
        centred = integers.sub_(middle)
        scales = (
            (centred * groups).sum(-1, keepdim=True) / centred.square().sum(-1, keepdim=True)
        ).nan_to_num(0)
        offsets = mean - scales * middle
    scales, offsets = scales.half(), offsets.half()
    integers = _nearest(groups - offsets.float(), scales.float(), 0, 15)
    return QuantizedWeight(integers.flatten(1).to(torch.int8), scales[..., 0], offsets[..., 0], bits=4)


def _doubled(codes: Tensor) -> Tensor:
    """`translate` is three times as fast as torch's indexing, which needs wide indices."""
    table = bytes(value % 256 for value in 16 * E2M1_DOUBLED)
    octets = bytearray(codes.contiguous().numpy().data).translate(table)
    return torch.frombuffer(octets, dtype=torch.int8).view(codes.shape)


def _pad(rows: Tensor, group: int) -> Tensor:
    return functional.pad(rows, (0, -rows.shape[1] % group)).contiguous()


def _nearest(groups: Tensor, scales: Tensor, lowest: int, highest: int) -> Tensor:
    return (groups / scales.where(scales != 0, 1)).round_().clamp_(lowest, highest)
