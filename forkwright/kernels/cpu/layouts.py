"""Packed weight layouts, each with the code that packs it and the code that reads it back.

A matrix is a sequence of panels, each of 32 outputs. A panel is a sequence of blocks, each of 32 or 64
inputs. A block is a sequence of cache lines, which alternate between the panel's two halves, followed by its
scales and offsets, if any. A cache line holds the weights of a few consecutive inputs for 16 outputs.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from forkwright.kernels.cpu import emit, host
from forkwright.kernels.cpu.emit import F16, FLOAT_VECTOR, I8, I16, INTEGER_VECTOR, LANES, Builder, Value
from forkwright.kernels.cpu.memory import CACHE_LINE
from forkwright.kernels.quantization import (
    GROUP,
    INT16_GROUP,
    QuantizedWeight,
    Weight,
    dense,
    quantize,
    quantize_int16,
)

PANEL = 2 * LANES
BLOCK = GROUP

PAIR_VECTOR = emit.vector_of(I16, 2 * LANES)
"""For each of 16 outputs, the integer weights of two consecutive inputs."""


@dataclass(frozen=True)
class WeightLayout:
    name: str
    line_inputs: int
    """How many inputs one cache line covers."""
    pack: Callable[[Weight], Tensor]
    """Packs outputs by inputs, padded to whole panels and blocks, as panels by blocks by `block_bytes`."""
    read_line: Callable[[Builder, Value], list[Value]]
    """Emits a cache line's load: a float vector per input or, if quantized, a `PAIR_VECTOR` per two."""
    read_scales: Callable[[Builder, Value], Value] | None = None
    has_offsets: bool = False
    block_inputs: int = BLOCK

    @property
    def has_scales(self) -> bool:
        return self.read_scales is not None

    @property
    def half_lines(self) -> int:
        return self.block_inputs // self.line_inputs

    @property
    def row_floats(self) -> int:
        """The size, in floats, of one block of a quantized row: its int16 values, scale and unrounded sum."""
        return self.block_inputs // 2 + 2

    @property
    def block_bytes(self) -> int:
        return (2 * self.half_lines + self.has_scales + self.has_offsets) * CACHE_LINE

    def line(self, builder: Builder, block: Value, index: Value, half: Value) -> list[Value]:
        return self.read_line(
            builder, emit.offset(builder, block, (index, 2 * CACHE_LINE), (half, CACHE_LINE))
        )

    def scales(self, builder: Builder, block: Value, half: Value) -> Value:
        return self._trailer(builder, block, 0, half)

    def offsets(self, builder: Builder, block: Value, half: Value) -> Value:
        return self._trailer(builder, block, 1, half)

    def _trailer(self, builder: Builder, block: Value, index: int, half: Value) -> Value:
        start = (2 * self.half_lines + index) * CACHE_LINE
        assert self.read_scales
        return self.read_scales(builder, emit.offset(builder, block, start, (half, CACHE_LINE // 2)))


def _split_into_lines(weight: Tensor, vectors: int, per_lane: int, block: int = BLOCK) -> Tensor:
    """Reshape to the axes: panel, block, cache line, half, vector, output, and inputs that share a lane."""
    split = weight.reshape(len(weight) // PANEL, 2, LANES, weight.shape[1] // block, -1, vectors, per_lane)
    return split.permute(0, 3, 4, 1, 5, 2, 6)


def _bytes(blocks: Tensor) -> Tensor:
    return blocks.flatten(2).contiguous().view(torch.uint8)


def _with_trailer(lines: Tensor, quantized: QuantizedWeight) -> Tensor:
    numbers = [part for part in (quantized.scales, quantized.offsets) if part is not None]
    return torch.cat(
        [_bytes(lines), *(_bytes(torch.unflatten(part, 0, (-1, PANEL)).mT) for part in numbers)], dim=2
    )


def _pack_floats(vectors: int, per_lane: int) -> Callable[[Weight], Tensor]:
    return lambda weight: _bytes(_split_into_lines(dense(weight), vectors, per_lane))


def _read_float32(builder: Builder, line: Value) -> list[Value]:
    return [emit.read(builder, line, FLOAT_VECTOR)]


def _read_float16(builder: Builder, pointer: Value) -> Value:
    return builder.fpext(emit.read(builder, pointer, emit.vector_of(F16)), FLOAT_VECTOR)


def _read_float16_line(builder: Builder, line: Value) -> list[Value]:
    return [_read_float16(builder, emit.offset(builder, line, start)) for start in (0, CACHE_LINE // 2)]


def _read_bfloat16(builder: Builder, line: Value) -> list[Value]:
    """A bfloat16 is the top half of a float32, so with two in a lane a shift and a mask widen them."""
    words = emit.read(builder, line, INTEGER_VECTOR)
    first = builder.shl(words, emit.constant(INTEGER_VECTOR, 16))
    second = builder.and_(words, emit.constant(INTEGER_VECTOR, -1 << 16))
    return [builder.bitcast(first, FLOAT_VECTOR), builder.bitcast(second, FLOAT_VECTOR)]


def _pack_int16(weight: Weight) -> Tensor:
    quantized = quantize_int16(dense(weight))
    pairs = quantized.integers.view(torch.int32)
    return _with_trailer(_split_into_lines(pairs, 1, 1, INT16_GROUP // 2), quantized)


def _read_int16(builder: Builder, line: Value) -> list[Value]:
    return [emit.read(builder, line, PAIR_VECTOR)]


def _read_bfloat16_scales(builder: Builder, pointer: Value) -> Value:
    words = builder.zext(emit.read(builder, pointer, emit.vector_of(I16)), INTEGER_VECTOR)
    return builder.bitcast(builder.shl(words, emit.constant(INTEGER_VECTOR, 16)), FLOAT_VECTOR)


def _pack_int8(weight: Weight) -> Tensor:
    quantized = quantize(weight, "int8")
    return _with_trailer(
        _split_into_lines(quantized.integers.contiguous().view(torch.int16), 2, 1, GROUP // 2), quantized
    )


def _read_int8(builder: Builder, line: Value) -> list[Value]:
    starts = [emit.offset(builder, line, start) for start in (0, CACHE_LINE // 2)]
    return [builder.sext(emit.read(builder, at, emit.vector_of(I8, 2 * LANES)), PAIR_VECTOR) for at in starts]


def _pack_int4(weight: Weight) -> Tensor:
    quantized = quantize(weight, "int4")
    first, second, third, fourth = _split_into_lines(quantized.integers.short(), 4, 2).unbind(4)
    return _with_trailer(first | second << 4 | third << 8 | fourth << 12, quantized)


def _read_int4(builder: Builder, line: Value) -> list[Value]:
    words = emit.read(builder, line, PAIR_VECTOR)
    shifted = [builder.lshr(words, emit.constant(PAIR_VECTOR, bits)) for bits in (0, 4, 8, 12)]
    return [builder.and_(nibbles, emit.constant(PAIR_VECTOR, 15)) for nibbles in shifted]


LAYOUTS = {
    layout.name: layout
    for layout in (
        WeightLayout("float32", 1, _pack_floats(1, 1), _read_float32),
        WeightLayout("float16", 2, _pack_floats(2, 1), _read_float16_line),
        WeightLayout("bfloat16", 2, _pack_floats(1, 2), _read_bfloat16),
        WeightLayout("int16", 2, _pack_int16, _read_int16, _read_bfloat16_scales, block_inputs=INT16_GROUP),
        WeightLayout("int8", 4, _pack_int8, _read_int8, _read_float16),
        WeightLayout("int8+offsets", 4, _pack_int8, _read_int8, _read_float16, has_offsets=True),
        WeightLayout("int4", 8, _pack_int4, _read_int4, _read_float16, has_offsets=True),
    )
}


def layout_for(weight: Weight, kind: str | None) -> WeightLayout:
    """The layout that holds `weight` as it is or, if it is not quantized yet, as `kind` asks."""
    if isinstance(weight, QuantizedWeight):
        return LAYOUTS["int4" if weight.bits == 4 else "int8" if weight.offsets is None else "int8+offsets"]
    if kind is None and weight.dtype.itemsize == 2 and host.HAS_PAIR_PRODUCTS:
        return LAYOUTS["int16"]
    return LAYOUTS[kind or str(weight.dtype).removeprefix("torch.")]
