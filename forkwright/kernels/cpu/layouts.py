"""Packed weight layouts, and the code that finds a block's weights and scales. `packing` writes them.

A matrix is a sequence of panels, each of 32 outputs. A panel is a sequence of blocks, each of 32 to 256
inputs. A block is a sequence of runs of cache lines, which alternate between the panel's two halves, followed
by the scales of its groups and then any offsets. A weight is `scale * (code - zero) + offset`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from forkwright.kernels.cpu import codes, emit
from forkwright.kernels.cpu.codes import UNSIGNED, Codes
from forkwright.kernels.cpu.emit import F16, FLOAT_VECTOR, I8, I16, INTEGER_VECTOR, LANES, Builder, Value
from forkwright.kernels.cpu.memory import CACHE_LINE
from forkwright.kernels.number_formats import E2M1_DOUBLED, GROUP, INT16_GROUP, NARROW_GROUP, SUPER_GROUP

PANEL = 2 * LANES
BLOCK = GROUP

WIDE_GROUP = 128
"""Wide enough that applying its scales takes a small part of a matmul's time."""

NORMAL_LEVELS = (-32, -24, -19, -15, -11, -8, -5, -2, 1, 4, 7, 10, 13, 17, 22, 28)
"""Near the best 16 levels for normally distributed weights, whose largest in a group is made negative."""


class Number(NamedTuple):
    """A type for scales and offsets."""

    size: int
    read: Callable[[Builder, Value], Value]


@dataclass(frozen=True)
class WeightLayout:
    name: str
    codes: Codes
    group_number: Number | None = None
    """The type of a group's scale and offset. Float weights have none."""
    block_number: Number | None = None
    """If set, the scales of a block have a common factor of this type, and so do its offsets."""
    group: int = GROUP
    groups: int = 1
    """The number of groups in a block."""
    zero: int = 0
    has_offsets: bool = False
    is_rotated: bool = False
    """Whether each group's inputs have gone through `rotation.rotate`, as the rows then must."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)

    @property
    def has_scales(self) -> bool:
        return self.group_number is not None

    @property
    def block_inputs(self) -> int:
        return self.group * self.groups

    @property
    def group_runs(self) -> int:
        return self.group // self.codes.run_inputs

    @property
    def block_bytes(self) -> int:
        return self._code_bytes + (1 + self.has_offsets) * self._scale_bytes

    @property
    def _code_bytes(self) -> int:
        return PANEL * self.block_inputs * self.codes.bits // 8

    @property
    def _scale_bytes(self) -> int:
        each, common = (number.size if number else 0 for number in (self.group_number, self.block_number))
        return PANEL * (self.groups * each + common)

    def run(self, builder: Builder, block: Value, index: Value, half: Value) -> Iterator[Value]:
        size = self.codes.run_lines * CACHE_LINE
        return self.codes.read_run(builder, emit.offset(builder, block, (index, 2 * size), (half, size)))

    def scales(self, builder: Builder, block: Value, group: Value, half: Value) -> Value:
        return self._numbers(builder, emit.offset(builder, block, self._code_bytes), group, half)

    def offsets(self, builder: Builder, block: Value, group: Value, half: Value) -> Value:
        start = emit.offset(builder, block, self._code_bytes + self._scale_bytes)
        return self._numbers(builder, start, group, half)

    def _numbers(self, builder: Builder, start: Value, group: Value, half: Value) -> Value:
        assert self.group_number
        size, read = self.group_number
        numbers = read(builder, emit.offset(builder, start, (group, PANEL * size), (half, LANES * size)))
        if not self.block_number:
            return numbers
        factors = emit.offset(
            builder, start, self.groups * PANEL * size, (half, LANES * self.block_number.size)
        )
        return builder.fmul(numbers, self.block_number.read(builder, factors))


def _top_bits(builder: Builder, numbers: Value, shift: int) -> Value:
    words = builder.shl(builder.zext(numbers, INTEGER_VECTOR), emit.constant(INTEGER_VECTOR, shift))
    return builder.bitcast(words, FLOAT_VECTOR)


def _read_bfloat16(builder: Builder, pointer: Value) -> Value:
    return _top_bits(builder, emit.read(builder, pointer, emit.vector_of(I16)), 16)


def _read_exponents(builder: Builder, pointer: Value) -> Value:
    return _top_bits(builder, emit.read(builder, pointer, emit.vector_of(I8)), 23)


def _read_int8(builder: Builder, pointer: Value) -> Value:
    return builder.sitofp(emit.read(builder, pointer, emit.vector_of(I8)), FLOAT_VECTOR)


def _read_float8(builder: Builder, pointer: Value) -> Value:
    """With a zero inserted after its sign, an E4M3 is the top of a float16 that is 256 times smaller."""
    shorts = emit.vector_of(I16)
    words = builder.sext(emit.read(builder, pointer, emit.vector_of(I8)), shorts)
    bits = builder.and_(builder.shl(words, emit.constant(shorts, 7)), emit.constant(shorts, ~0x4000))
    floats = builder.fpext(builder.bitcast(bits, emit.vector_of(F16)), FLOAT_VECTOR)
    return builder.fmul(floats, emit.constant(FLOAT_VECTOR, 256.0))


_FLOAT32, _FLOAT16 = Number(4, codes.read_float32), Number(2, codes.read_float16)
_BFLOAT16, _FLOAT8 = Number(2, _read_bfloat16), Number(1, _read_float8)
_EXPONENT, _INT8 = Number(1, _read_exponents), Number(1, _read_int8)


def _integer_layouts() -> Iterator[WeightLayout]:
    """For checkpoints' integers. Without offsets, the middle code stands for zero."""
    for bits, group in ((4, GROUP), (4, WIDE_GROUP), (5, GROUP), (6, NARROW_GROUP), (8, GROUP)):
        plain = WeightLayout(
            f"int{bits}/{group}",
            UNSIGNED[bits],
            _FLOAT16,
            group=group,
            groups=WIDE_GROUP // group,
            zero=1 << bits - 1,
        )
        yield plain
        yield replace(plain, name=f"{plain.name}+offsets", has_offsets=True, zero=plain.zero * (bits > 5))


def _k_quant(bits: int, group: int, zero: int) -> WeightLayout:
    groups = SUPER_GROUP // group
    return WeightLayout(f"q{bits}_k", UNSIGNED[bits], _INT8, _FLOAT16, group, groups, zero, not zero)


def _table_layout(name: str, levels: tuple[int, ...], number: Number) -> WeightLayout:
    zero = -min(levels)
    return WeightLayout(name, codes.table_codes([level + zero for level in levels]), number, zero=zero)


def _rotated(bits: int) -> WeightLayout:
    name = f"rotated{bits}"
    if bits == 4:
        layout = _table_layout(name, NORMAL_LEVELS, _BFLOAT16)
    else:
        layout = WeightLayout(name, UNSIGNED[bits], _BFLOAT16, zero=1 << bits - 1)
    return replace(layout, group=WIDE_GROUP, is_rotated=True)


LAYOUTS = {
    layout.name: layout
    for layout in (
        WeightLayout("float32", codes.FLOAT32),
        WeightLayout("float16", codes.FLOAT16),
        WeightLayout("bfloat16", codes.BFLOAT16),
        WeightLayout("int16", codes.INT16, _BFLOAT16, group=INT16_GROUP),
        *_integer_layouts(),
        _k_quant(4, GROUP, zero=0),
        _k_quant(5, GROUP, zero=0),
        _k_quant(6, NARROW_GROUP, zero=32),
        # Two groups' scales fill a cache line. Each NVFP4 block repeats the global scales, so it is longer.
        replace(_table_layout("mxfp4", E2M1_DOUBLED, _EXPONENT), groups=2),
        replace(
            _table_layout("nvfp4", E2M1_DOUBLED, _FLOAT8), block_number=_FLOAT32, group=NARROW_GROUP, groups=8
        ),
        *map(_rotated, (4, 5, 6, 8)),
    )
}


def _named(name: str) -> WeightLayout:
    return LAYOUTS[name]
