"""Chooses a layout for a matrix, and writes the matrix in it."""

import torch
from torch import Tensor
from torch.nn import functional

from forkwright.kernels.cpu import host, rotated
from forkwright.kernels.cpu.codes import BFLOAT16, Codes
from forkwright.kernels.cpu.emit import LANES
from forkwright.kernels.cpu.layouts import LAYOUTS, PANEL, WIDE_GROUP, WeightLayout
from forkwright.kernels.projection import Projection
from forkwright.kernels.quantization import (
    QuantizedWeight,
    Weight,
    dense,
    nibbles,
    quantize_int16,
    scale_bytes,
)

_WEIGHTS_AT_ONCE = 1 << 18
"""How many weights are packed at a time, so that the temporaries stay in the cache."""


def layout_for(weight: Weight, bits: int | None) -> WeightLayout:
    """The layout that holds `weight` as it is or, if it has more than `bits` bits, a rotated one."""
    if isinstance(weight, QuantizedWeight) and weight.bits <= (bits or 8):
        return LAYOUTS[_quantized_layout(weight)]
    if bits:
        return LAYOUTS[f"rotated{bits}"]
    assert isinstance(weight, Tensor)
    if weight.dtype.itemsize == 2 and host.HAS_PAIR_PRODUCTS:
        return LAYOUTS["int16"]
    return LAYOUTS[str(weight.dtype).removeprefix("torch.")]


def _quantized_layout(weight: QuantizedWeight) -> str:
    if weight.fp4:
        return weight.fp4
    if weight.super_scales is not None:
        return f"q{weight.bits}_k"
    name = f"int{weight.bits}/{WIDE_GROUP if weight.bits == 4 and _has_wide_groups(weight) else weight.group}"
    if weight.offsets is None:
        return name
    is_centred = weight.bits < 6 and torch.equal(weight.offsets, weight.scales * -(1 << weight.bits - 1))
    return name if is_centred else f"{name}+offsets"


def _has_wide_groups(weight: QuantizedWeight) -> bool:
    repeats = WIDE_GROUP // weight.group
    numbers = [part for part in (weight.scales, weight.offsets) if part is not None]
    return all(torch.equal(part[:, ::repeats].repeat_interleave(repeats, 1), part) for part in numbers)


def pack(weight: Weight, layout: WeightLayout, out: Tensor) -> None:
    """Fill `out`, which is panels by blocks by `block_bytes`. The matrix is padded with zeros."""
    inputs = out.shape[1] * layout.block_inputs
    at_once = max(1, _WEIGHTS_AT_ONCE // (PANEL * inputs))
    for panel in range(0, len(out), at_once):
        part = Projection(weight).take_outputs(slice(panel * PANEL, (panel + at_once) * PANEL)).weight
        codes, numbers = _encode(part, layout, inputs)
        pieces = [_runs(codes, layout), *(_trailer(each, out.shape[1]) for each in numbers)]
        octets = [each.flatten(2).contiguous().view(torch.uint8) for each in pieces]
        torch.cat(octets, 2, out=out[panel : panel + at_once])


def _encode(weight: Weight, layout: WeightLayout, inputs: int) -> tuple[Tensor, list[Tensor]]:
    """The codes, and what follows them in a block, all padded and with outputs on axis 0."""
    if isinstance(weight, QuantizedWeight) and not layout.is_rotated:
        return _encode_quantized(weight, layout, inputs)
    floats = _pad(dense(weight), inputs)
    if layout.is_rotated:
        return _encode_rotated(floats.to(torch.float32, copy=True), layout)
    if layout.has_scales:
        quantized = quantize_int16(floats)
        return quantized.integers, [quantized.scales]
    return floats, []


def _encode_rotated(floats: Tensor, layout: WeightLayout) -> tuple[Tensor, list[Tensor]]:
    scales = torch.from_numpy(rotated.search_scales(floats.numpy(), layout)).bfloat16()
    rotated.round_to_codes(floats.numpy(), scales.float().numpy(), layout)
    return floats.to(torch.uint8), [scales.view(len(floats), -1)]


def _encode_quantized(
    weight: QuantizedWeight, layout: WeightLayout, inputs: int
) -> tuple[Tensor, list[Tensor]]:
    blocks = inputs // layout.block_inputs
    if weight.fp4:
        codes, numbers = nibbles(weight), [scale_bytes(weight)]
    else:
        codes = weight.integers.view(torch.uint8) + layout.zero * (weight.bits > 5)
        numbers = [weight.scales]
        if layout.has_offsets and weight.offsets is not None:
            numbers.append(weight.offsets)
    numbers = [_pad(each[:, :: layout.group // weight.group], inputs // layout.group) for each in numbers]
    if weight.global_scales is not None:
        numbers.append(_pad(weight.global_scales, 1).repeat(1, blocks))
    if weight.super_scales is not None:
        factors = [_pad(each, blocks) for each in weight.super_scales.unbind(2)]
        numbers = [part for pair in zip(numbers, factors, strict=False) for part in _factor_out(*pair)]
    return _pad(codes, inputs), numbers


def _factor_out(numbers: Tensor, factors: Tensor) -> tuple[Tensor, Tensor]:
    multiples = numbers.float().view(*factors.shape, -1) / factors[..., None]
    return multiples.nan_to_num(0).round().to(torch.int8), factors


def _pad(rows: Tensor, width: int) -> Tensor:
    return functional.pad(rows, (0, width - rows.shape[1], 0, -len(rows) % PANEL)).contiguous()


def _trailer(numbers: Tensor, blocks: int) -> Tensor:
    """Arrange as the axes: panel, block, group and output."""
    return numbers.reshape(len(numbers) // PANEL, PANEL, blocks, -1).permute(0, 2, 3, 1)


def _runs(values: Tensor, layout: WeightLayout) -> Tensor:
    """Arrange as the axes: panel, block, run, half, line or vector, and output."""
    codes = layout.codes
    lanes = values if codes.lane_inputs == 1 and codes is not BFLOAT16 else values.view(torch.int32)
    blocks, block_runs = values.shape[1] // layout.block_inputs, layout.groups * layout.group_runs
    runs = lanes.view(len(values) // PANEL, 2, LANES, blocks, block_runs, -1).permute(0, 3, 4, 1, 5, 2)
    return _narrow(runs.contiguous(), codes) if codes.bits < 8 else runs


def _narrow(runs: Tensor, codes: Codes) -> Tensor:
    """The inverse of `codes._narrow_run`."""
    low = runs & 0x0F0F0F0F
    lines = low[..., ::2, :] | low[..., 1::2, :] << 4
    if codes.bits == 4:
        return lines
    shifts = torch.arange(codes.run_vectors, dtype=torch.int32)[:, None] * (codes.bits - 4)
    high = ((runs ^ low) >> 4 << shifts).sum(-2, keepdim=True, dtype=torch.int32)
    return torch.cat([lines, high], -2)
