"""Matrix products that dequantize tiles in registers. The experts' product shares their loop."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from forkwright.kernels.number_formats import GROUP
from forkwright.kernels.triton.launch import launch

_RUN = tl.constexpr(GROUP)
"""How many consecutive inputs load their scale together, unless groups are narrower."""

_FEW_ROWS = 16
_WANTED_PROGRAMS = 512
"""With few rows, it takes about this many to saturate a large GPU's memory bandwidth."""

_MIN_SPLIT_INPUTS = 512


class WeightArguments(NamedTuple):
    """A matrix, outputs by inputs. Without scales, its elements are the weights themselves."""

    elements: tl.tensor
    scales: tl.tensor
    offsets: tl.tensor
    global_scales: tl.tensor
    bias: tl.tensor
    inputs: tl.constexpr
    groups: tl.constexpr
    group_size: tl.constexpr


class Tile(NamedTuple):
    rows: tl.constexpr
    outputs: tl.constexpr
    inputs: tl.constexpr


def tile_for(rows: int) -> Tile:
    return Tile(*map(tl.constexpr, (_FEW_ROWS, 32, 128) if rows <= _FEW_ROWS else (64, 64, 64)))


def multiply(rows: Tensor, weights: WeightArguments, outputs: int, residual: Tensor | None) -> Tensor:
    """Few rows give few tiles, so their inputs are split among programs too (split-K), and summed after."""
    tile, inputs = tile_for(len(rows)), weights.inputs.value
    grid = (triton.cdiv(len(rows), tile.rows.value), triton.cdiv(outputs, tile.outputs.value))
    wanted = min(_WANTED_PROGRAMS // grid[1], inputs // _MIN_SPLIT_INPUTS) if len(rows) <= _FEW_ROWS else 1
    span = triton.cdiv(inputs, max(wanted, 1) * tile.inputs.value) * tile.inputs.value
    splits = triton.cdiv(inputs, span)
    out = rows.new_empty(splits, len(rows), outputs, dtype=torch.float32 if splits > 1 else None)
    launch(_multiply, (*grid, splits), rows, len(rows), weights, residual, out, outputs, span, tile)
    return out.sum(0).to(rows.dtype) if splits > 1 else out[0]


@triton.jit(do_not_specialize=["row_count"])
def _multiply(
    rows: tl.tensor,
    row_count: tl.tensor,
    weights: WeightArguments,
    residual: tl.tensor,
    out: tl.tensor,
    outputs: tl.constexpr,
    span: tl.constexpr,
    tile: Tile,
) -> None:
    row = (tl.program_id(0) * tile.rows + tl.arange(0, tile.rows)).to(tl.int64)[:, None]
    output = (tl.program_id(1) * tile.outputs + tl.arange(0, tile.outputs)).to(tl.int64)
    split, live = tl.program_id(2), output < outputs
    sums = tile_product(
        rows + row * weights.inputs, row < row_count, weights, output, live, split * span, span, tile
    )
    indices, inside = row * outputs + output[None, :], (row < row_count) & live[None, :]
    if residual is not None:
        sums += tl.where(split == 0, tl.load(residual + indices, inside, 0.0).to(tl.float32), 0.0)
    tl.store(out + split * row_count * outputs + indices, sums, inside)


@triton.jit
def tile_product(
    row_starts: tl.tensor,
    live_rows: tl.tensor,
    weights: WeightArguments,
    output: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    span: tl.constexpr,
    tile: Tile,
) -> tl.tensor:
    """Rows times the weights' lines `output`, over `span` inputs. The span that starts at 0 adds the bias."""
    sums = tl.full([tile.rows, tile.outputs], 0.0, tl.float32)
    for offset in range(0, span, tile.inputs):
        column = start + offset + tl.arange(0, tile.inputs)[None, :]
        block = tl.load(row_starts + column, live_rows & (column < weights.inputs), 0.0)
        if weights.scales is None:
            lines = weights.elements + output[:, None] * weights.inputs
            lines = tl.load(lines + column, live[:, None] & (column < weights.inputs), 0.0)
        else:
            lines = _dequantize(weights, output[:, None], live[:, None], start + offset, tile).to(block.dtype)
        sums = tl.dot(block, tl.trans(lines), sums, input_precision="ieee")
    if weights.global_scales is not None:
        # Applied to the sums, so that the dequantized tiles are exact in 16 bits.
        sums *= tl.load(weights.global_scales + output, live, 0.0)[None, :]
    if weights.bias is not None:
        sums += tl.where(start == 0, tl.load(weights.bias + output, live, 0.0).to(tl.float32), 0.0)[None, :]
    return sums


@triton.jit
def _dequantize(
    weights: WeightArguments, output: tl.tensor, live: tl.tensor, first: tl.tensor, tile: Tile
) -> tl.tensor:
    """Dequantize a tile of weights, outputs by inputs, starting at input `first`."""
    is_packed: tl.constexpr = weights.elements.dtype.element_ty == tl.uint8
    per_byte: tl.constexpr = 2 if is_packed else 1
    row_bytes: tl.constexpr = weights.groups * weights.group_size // per_byte
    run: tl.constexpr = _RUN if weights.group_size % _RUN == 0 else _RUN // 2
    runs: tl.constexpr = tile.inputs // run
    byte = first // per_byte + tl.arange(0, tile.inputs // per_byte)[None, :]
    integers = tl.load(weights.elements + output * row_bytes + byte, live & (byte < row_bytes), 0)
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
