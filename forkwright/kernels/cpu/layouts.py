"""Packed weight layouts, each with the code that packs it and the code that reads it back.

A matrix is a sequence of panels, each of 32 outputs. A panel is a sequence of blocks, each of 32 to 128
inputs. A block is a sequence of cache lines, which alternate between the panel's two halves, followed by the
scales of each of its groups, and then any offsets or global scales. A cache line holds the weights of a few
consecutive inputs for 16 outputs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from forkwright.kernels.cpu import emit, host
from forkwright.kernels.cpu.emit import F16, FLOAT_VECTOR, I8, I16, INTEGER_VECTOR, LANES, Builder, Value
from forkwright.kernels.cpu.memory import CACHE_LINE
from forkwright.kernels.quantization import (
    E2M1_DOUBLED,
    GROUP,
    INT16_GROUP,
    NVFP4_GROUP,
    QuantizedWeight,
    Weight,
    dense,
    nibbles,
    quantize,
    quantize_int16,
    scale_bytes,
)

PANEL = 2 * LANES
BLOCK = GROUP

PAIR_VECTOR = emit.vector_of(I16, 2 * LANES)
"""For each of 16 outputs, the integer weights of two consecutive inputs."""

_SHORT_VECTOR, _LINE_VECTOR = emit.vector_of(I16), emit.vector_of(I8, CACHE_LINE)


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
    groups: int = 1
    """How many scales each output has in a block."""
    scale_size: int = 2
    """In bytes."""
    has_global_scales: bool = False

    @property
    def has_scales(self) -> bool:
        return self.read_scales is not None

    @property
    def half_lines(self) -> int:
        return self.block_inputs // self.line_inputs

    @property
    def group_lines(self) -> int:
        return self.half_lines // self.groups

    @property
    def row_floats(self) -> int:
        """The size, in floats, of one block of a quantized row: its int16 values, scale and unrounded sum."""
        return self.block_inputs // 2 + 2

    @property
    def block_bytes(self) -> int:
        return self._scales_end + PANEL * (2 * self.has_offsets + 4 * self.has_global_scales)

    @property
    def _scales_end(self) -> int:
        return 2 * self.half_lines * CACHE_LINE + self.has_scales * self.groups * PANEL * self.scale_size

    def line(self, builder: Builder, block: Value, index: Value, half: Value) -> list[Value]:
        return self.read_line(
            builder, emit.offset(builder, block, (index, 2 * CACHE_LINE), (half, CACHE_LINE))
        )

    def scales(self, builder: Builder, block: Value, group: Value, half: Value) -> Value:
        assert self.read_scales
        start, size = 2 * self.half_lines * CACHE_LINE, LANES * self.scale_size
        scales = self.read_scales(
            builder, emit.offset(builder, block, start, (group, 2 * size), (half, size))
        )
        if not self.has_global_scales:
            return scales
        global_scales = emit.offset(builder, block, self._scales_end, (half, 4 * LANES))
        return builder.fmul(scales, emit.read(builder, global_scales, FLOAT_VECTOR))

    def offsets(self, builder: Builder, block: Value, half: Value) -> Value:
        return _read_float16(builder, emit.offset(builder, block, self._scales_end, (half, 2 * LANES)))


def _split_into_lines(weight: Tensor, vectors: int, per_lane: int, block: int = BLOCK) -> Tensor:
    """Reshape to the axes: panel, block, cache line, half, vector, output, and inputs that share a lane."""
    split = weight.reshape(len(weight) // PANEL, 2, LANES, weight.shape[1] // block, -1, vectors, per_lane)
    return split.permute(0, 3, 4, 1, 5, 2, 6)


def _bytes(blocks: Tensor) -> Tensor:
    return blocks.flatten(2).contiguous().view(torch.uint8)


def _with_trailer(lines: Tensor, *numbers: Tensor | None) -> Tensor:
    """Append to each block its columns of each of `numbers`, which have outputs on axis 0."""
    panels, blocks = lines.shape[:2]
    trailers = [part.reshape(panels, PANEL, blocks, -1) for part in numbers if part is not None]
    return torch.cat([_bytes(lines), *(_bytes(part.permute(0, 2, 3, 1)) for part in trailers)], dim=2)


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
    return _with_trailer(_split_into_lines(pairs, 1, 1, INT16_GROUP // 2), quantized.scales)


def _read_int16(builder: Builder, line: Value) -> list[Value]:
    return [emit.read(builder, line, PAIR_VECTOR)]


def _read_bfloat16_scales(builder: Builder, pointer: Value) -> Value:
    words = builder.zext(emit.read(builder, pointer, _SHORT_VECTOR), INTEGER_VECTOR)
    return builder.bitcast(builder.shl(words, emit.constant(INTEGER_VECTOR, 16)), FLOAT_VECTOR)


def _pack_int8(weight: Weight) -> Tensor:
    quantized = quantize(weight, "int8")
    lines = _split_into_lines(quantized.integers.contiguous().view(torch.int16), 2, 1, GROUP // 2)
    return _with_trailer(lines, quantized.scales, quantized.offsets)


def _read_int8(builder: Builder, line: Value) -> list[Value]:
    starts = [emit.offset(builder, line, start) for start in (0, CACHE_LINE // 2)]
    return [builder.sext(emit.read(builder, at, emit.vector_of(I8, 2 * LANES)), PAIR_VECTOR) for at in starts]


def _nibble_lines(weight: QuantizedWeight, block: int) -> Tensor:
    first, second, third, fourth = _split_into_lines(nibbles(weight).short(), 4, 2, block).unbind(4)
    return first | second << 4 | third << 8 | fourth << 12


def _shifted(builder: Builder, line: Value) -> list[Value]:
    """Four copies of a line, each with another of a word's nibbles in its lowest bits."""
    words = emit.read(builder, line, PAIR_VECTOR)
    return [builder.lshr(words, emit.constant(PAIR_VECTOR, bits)) for bits in (0, 4, 8, 12)]


def _pack_int4(weight: Weight) -> Tensor:
    quantized = quantize(weight, "int4")
    return _with_trailer(_nibble_lines(quantized, BLOCK), quantized.scales, quantized.offsets)


def _read_int4(builder: Builder, line: Value) -> list[Value]:
    return [builder.and_(words, emit.constant(PAIR_VECTOR, 15)) for words in _shifted(builder, line)]


def _fp4_layout(
    name: str,
    read_scales: Callable[[Builder, Value], Value],
    group: int,
    groups: int,
    has_global_scales: bool,
) -> WeightLayout:
    block = group * groups

    def pack(weight: Weight) -> Tensor:
        assert isinstance(weight, QuantizedWeight)
        lines, global_scales = _nibble_lines(weight, block), weight.global_scales
        if global_scales is not None:
            global_scales = global_scales.repeat(1, lines.shape[1])
        return _with_trailer(lines, scale_bytes(weight), global_scales)

    return WeightLayout(name, 8, pack, _read_fp4, read_scales, False, block, groups, 1, has_global_scales)


def _read_fp4(builder: Builder, line: Value) -> list[Value]:
    shifted = _shifted(builder, line)
    if "avx512bw" in host.FEATURES:
        # This reads five bits of each index. With the table repeated, the fifth needs no mask.
        table = PAIR_VECTOR(2 * E2M1_DOUBLED)
        return [
            emit.call(builder, "llvm.x86.avx512.permvar.hi.512", PAIR_VECTOR, table, at) for at in shifted
        ]
    codes = [builder.and_(words, emit.constant(PAIR_VECTOR, 0x0F0F)) for words in shifted[:2]]
    doubled = [_decode_fp4(builder, builder.bitcast(each, _LINE_VECTOR)) for each in codes]
    pairs, eight = [builder.bitcast(each, PAIR_VECTOR) for each in doubled], emit.constant(PAIR_VECTOR, 8)
    return [builder.ashr(words, eight) for words in (*(builder.shl(each, eight) for each in pairs), *pairs)]


def _decode_fp4(builder: Builder, codes: Value) -> Value:
    """Look each byte up in `E2M1_DOUBLED`."""
    if "avx2" in host.FEATURES:
        table = emit.vector_of(I8, 32)(2 * E2M1_DOUBLED)
        halves = [emit.shuffle(builder, codes, range(start, start + 32)) for start in (0, 32)]
        low, high = (emit.call(builder, "llvm.x86.avx2.pshuf.b", table.type, table, at) for at in halves)
        return emit.shuffle(builder, low, range(CACHE_LINE), high)
    each = partial(emit.constant, _LINE_VECTOR)
    sizes = magnitudes = builder.and_(codes, each(7))
    # The step between values doubles after the codes 4 and 6.
    for slope, intercept in ((2, 4), (4, 16)):
        steeper = builder.sub(builder.mul(magnitudes, each(slope)), each(intercept))
        sizes = builder.select(builder.icmp_signed(">", steeper, sizes), steeper, sizes)
    return builder.select(builder.icmp_signed(">", codes, each(7)), builder.sub(each(0), sizes), sizes)


def _read_exponents(builder: Builder, pointer: Value) -> Value:
    exponents = builder.zext(emit.read(builder, pointer, emit.vector_of(I8)), INTEGER_VECTOR)
    return builder.bitcast(builder.shl(exponents, emit.constant(INTEGER_VECTOR, 23)), FLOAT_VECTOR)


def _read_float8(builder: Builder, pointer: Value) -> Value:
    """With a zero inserted after its sign, an E4M3 is the top of a float16 that is 256 times smaller."""
    words = builder.sext(emit.read(builder, pointer, emit.vector_of(I8)), _SHORT_VECTOR)
    shifted = builder.shl(words, emit.constant(_SHORT_VECTOR, 7))
    halves = builder.bitcast(
        builder.and_(shifted, emit.constant(_SHORT_VECTOR, ~0x4000)), emit.vector_of(F16)
    )
    return builder.fmul(builder.fpext(halves, FLOAT_VECTOR), emit.constant(FLOAT_VECTOR, 256.0))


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
        # Two groups' scales fill a cache line. Each NVFP4 block repeats the global scales, so it is longer.
        _fp4_layout("mxfp4", _read_exponents, GROUP, groups=2, has_global_scales=False),
        _fp4_layout("nvfp4", _read_float8, NVFP4_GROUP, groups=8, has_global_scales=True),
    )
}


def layout_for(weight: Weight, kind: str | None) -> WeightLayout:
    """The layout that holds `weight` as it is or, if it is not quantized yet, as `kind` asks."""
    if isinstance(weight, QuantizedWeight):
        if weight.bits == 4:
            return LAYOUTS[weight.fp4 or "int4"]
        return LAYOUTS["int8" if weight.offsets is None else "int8+offsets"]
    if kind is None and weight.dtype.itemsize == 2 and host.HAS_PAIR_PRODUCTS:
        return LAYOUTS["int16"]
    return LAYOUTS[kind or str(weight.dtype).removeprefix("torch.")]
