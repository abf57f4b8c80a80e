"""How weights are stored in cache lines, with the code that reads them back as vectors.

A vector has a 32-bit lane for each of 16 outputs. A lane holds one float, two int16, or the unsigned bytes of
four consecutive inputs, which is what the processor's dot-product instructions take.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from forkwright.kernels.cpu import emit, host
from forkwright.kernels.cpu.emit import BYTE_VECTOR, F16, FLOAT_VECTOR, INTEGER_VECTOR, Builder, Value
from forkwright.kernels.cpu.memory import CACHE_LINE

_EACH_BYTE = 0x01010101


@dataclass(frozen=True)
class Codes:
    """A run is the fewest cache lines that hold a whole number of vectors."""

    bits: int
    read_run: Callable[[Builder, Value], Iterator[Value]]
    """Emits each of a run's vectors only when it is asked for, so that few registers are live."""
    run_vectors: int = 1
    lane_inputs: int = 4
    table: tuple[int, ...] = ()
    """If given, what is stored is an index into these bytes."""

    @property
    def run_inputs(self) -> int:
        return self.run_vectors * self.lane_inputs

    @property
    def run_lines(self) -> int:
        return self.run_inputs * self.bits // 32

    @property
    def largest(self) -> int:
        return max(self.table, default=(1 << self.bits) - 1)


def read_float32(builder: Builder, pointer: Value) -> Value:
    return emit.read(builder, pointer, FLOAT_VECTOR)


def read_float16(builder: Builder, pointer: Value) -> Value:
    return builder.fpext(emit.read(builder, pointer, emit.vector_of(F16)), FLOAT_VECTOR)


def _float32_run(builder: Builder, run: Value) -> Iterator[Value]:
    yield read_float32(builder, run)


def _float16_run(builder: Builder, run: Value) -> Iterator[Value]:
    for start in (0, CACHE_LINE // 2):
        yield read_float16(builder, emit.offset(builder, run, start))


def _bfloat16_run(builder: Builder, run: Value) -> Iterator[Value]:
    """A bfloat16 is the top half of a float32, so with two in a lane a shift and a mask widen them."""
    words = _line(builder, run, 0)
    yield builder.bitcast(_shift_left(builder, words, 16), FLOAT_VECTOR)
    yield builder.bitcast(builder.and_(words, emit.constant(INTEGER_VECTOR, -1 << 16)), FLOAT_VECTOR)


def _whole_run(builder: Builder, run: Value) -> Iterator[Value]:
    yield _line(builder, run, 0)


def _narrow_run(bits: int, vectors: int, builder: Builder, run: Value) -> Iterator[Value]:
    """Each line has the low four bits of two vectors. A last line has the higher bits of them all."""
    for index in range(vectors):
        low = _shift_left(builder, _line(builder, run, index // 2), -4 * (index % 2))
        codes = _mask_bytes(builder, low, 0x0F)
        if bits > 4:
            high = _shift_left(builder, _line(builder, run, vectors // 2), 4 - index * (bits - 4))
            codes = builder.or_(codes, _mask_bytes(builder, high, (1 << bits) - 16))
        yield codes


def _line(builder: Builder, run: Value, index: int) -> Value:
    return emit.read(builder, emit.offset(builder, run, index * CACHE_LINE), INTEGER_VECTOR)


def _shift_left(builder: Builder, words: Value, bits: int) -> Value:
    shift = builder.shl if bits > 0 else builder.lshr
    return shift(words, emit.constant(INTEGER_VECTOR, abs(bits)))


def _mask_bytes(builder: Builder, words: Value, mask: int) -> Value:
    return builder.and_(words, emit.constant(INTEGER_VECTOR, mask * _EACH_BYTE))


def _look_up(builder: Builder, table: Sequence[int], indices: Value) -> Value:
    if "avx512bw" in host.FEATURES:
        name, parts = "llvm.x86.avx512.pshuf.b.512", 1
    elif host.IS_X86:
        name, parts = "llvm.x86.avx2.pshuf.b", 2
    else:
        name, parts = "llvm.aarch64.neon.tbl1.v16i8", 4
    operands = BYTE_VECTOR(4 * list(table)), builder.bitcast(indices, BYTE_VECTOR)
    return builder.bitcast(emit.call_in_parts(builder, name, parts, BYTE_VECTOR, *operands), INTEGER_VECTOR)


def table_codes(table: Sequence[int]) -> Codes:
    """Four-bit indices into 16 bytes, which one shuffle looks up."""

    def read_run(builder: Builder, run: Value) -> Iterator[Value]:
        return (_look_up(builder, table, indices) for indices in _narrow_run(4, 2, builder, run))

    return Codes(4, read_run, run_vectors=2, table=tuple(table))


FLOAT32 = Codes(32, _float32_run, lane_inputs=1)
FLOAT16 = Codes(16, _float16_run, run_vectors=2, lane_inputs=1)
BFLOAT16 = Codes(16, _bfloat16_run, run_vectors=2, lane_inputs=1)
INT16 = Codes(16, _whole_run, lane_inputs=2)

UNSIGNED = {8: Codes(8, _whole_run)} | {
    bits: Codes(bits, partial(_narrow_run, bits, vectors), vectors)
    for bits, vectors in ((4, 2), (5, 8), (6, 4))
}
"""By their number of bits."""
