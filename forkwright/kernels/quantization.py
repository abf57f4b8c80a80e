"""Weights as small integers, in groups of consecutive inputs.

A weight is `scale * integer + offset`, with a scale and an offset for each group. GGUF's Q8_0, Q4_0 and Q4_K,
AWQ and GPTQ can all be put in this form.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

GROUP = 32

INT16_GROUP = 64

INT16_ROW_LENGTH = 32760.0
INT16_WEIGHT_LENGTH = 65400.0
"""The greatest Euclidean lengths of a group of inputs, and of a group of weights, before rounding.

No dot product exceeds the product of the lengths, so these keep every sum within an int32.
"""

_FITTING_ROUNDS = 3


@dataclass(frozen=True)
class Groups:
    integers: Tensor
    """Outputs by inputs."""
    scales: Tensor
    """Outputs by groups, in 16 bits, as are the offsets."""
    offsets: Tensor | None = None


def quantize_int16(weight: Tensor) -> Groups:
    """Scales are powers of two, so a bfloat16 weight stays exact unless it is far smaller than its group."""
    groups = weight.to(torch.float32, copy=True).reshape(len(weight), -1, INT16_GROUP)
    lengths, peaks = groups.norm(dim=-1, keepdim=True), groups.abs().amax(-1, keepdim=True)
    least = torch.maximum(lengths / INT16_WEIGHT_LENGTH, peaks / INT16_ROW_LENGTH)
    scales = least.clamp_(min=2.0**-60).log2_().ceil_().exp2_()
    return Groups(groups.mul_(1 / scales).round_().flatten(1).to(torch.int16), scales[..., 0].bfloat16())


def quantize_int8(weight: Tensor) -> Groups:
    """Integers from -127 to 127, without offsets."""
    groups = weight.float().reshape(len(weight), -1, GROUP)
    scales = (groups.abs().amax(-1, keepdim=True) / 127).half()
    integers = _nearest(groups, scales.float(), -127, 127)
    return Groups(integers.flatten(1).to(torch.int8), scales[..., 0])


def quantize_int4(weight: Tensor) -> Groups:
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
    return Groups(integers.flatten(1).to(torch.int8), scales[..., 0], offsets[..., 0])


def _nearest(groups: Tensor, scales: Tensor, lowest: int, highest: int) -> Tensor:
    return (groups / scales.where(scales != 0, 1)).round_().clamp_(lowest, highest)
