"""Helpers that emit LLVM vector instructions."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils

Builder: TypeAlias = Any
Value: TypeAlias = Any

LANES = 16
"""Elements in a vector. LLVM maps one onto one AVX-512 register, two of AVX2's or four of NEON's."""

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()


def vector_of(element: Any, count: int = LANES) -> Any:
    return ir.VectorType(element, count)


FLOAT_VECTOR, INTEGER_VECTOR = vector_of(F32), vector_of(I32)
PAIR_VECTOR, BYTE_VECTOR = vector_of(I16, 2 * LANES), vector_of(I8, 4 * LANES)


def constant(kind: Any, value: float) -> Value:
    return ir.Constant(kind, [value] * kind.count)


def shuffle(builder: Builder, vector: Value, lanes: Iterable[int], second: Value | None = None) -> Value:
    order = list(lanes)
    other = vector if second is None else second
    return builder.shuffle_vector(vector, other, ir.Constant(vector_of(I32, len(order)), order))


def splat(builder: Builder, scalar: Value) -> Value:
    single = builder.insert_element(ir.Constant(vector_of(scalar.type), ir.Undefined), scalar, I32(0))
    return shuffle(builder, single, [0] * LANES)


def offset(builder: Builder, pointer: Value, *terms: Value | tuple[Value, Value]) -> Value:
    """`pointer` plus each term, in elements. A pair is multiplied first, and Python integers are allowed."""
    for term in terms:
        first, second = term if isinstance(term, tuple) else (term, 1)
        factors = [I64(factor) if isinstance(factor, int) else factor for factor in (first, second)]
        pointer = builder.gep(pointer, [builder.mul(*factors)])
    return pointer


def read(builder: Builder, pointer: Value, kind: Any) -> Value:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=1)


def write(builder: Builder, pointer: Value, value: Value) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)


def call(builder: Builder, name: str, result: Any, *arguments: Value) -> Value:
    """Call one of LLVM's intrinsics, or a function of the C library."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def call_in_parts(builder: Builder, name: str, parts: int, result: Any, *vectors: Value) -> Value:
    """Call an intrinsic for narrower registers on each of `parts` equal parts, and join the results."""
    kind, sizes = (
        vector_of(result.element, result.count // parts),
        [each.type.count // parts for each in vectors],
    )
    results = []
    for part in range(parts):
        lanes = (range(part * size, (part + 1) * size) for size in sizes)
        results.append(call(builder, name, kind, *map(partial(shuffle, builder), vectors, lanes)))
    return concatenate(builder, results)


def concatenate(builder: Builder, vectors: Sequence[Value]) -> Value:
    """Their number must be a power of two."""
    if len(vectors) == 1:
        return vectors[0]
    half = len(vectors) // 2
    low, high = concatenate(builder, vectors[:half]), concatenate(builder, vectors[half:])
    return shuffle(builder, low, range(2 * low.type.count), high)


def multiply_add(builder: Builder, first: Value, second: Value, addend: Value) -> Value:
    return call(builder, f"llvm.fma.v{LANES}f32", FLOAT_VECTOR, first, second, addend)


def prefetch(builder: Builder, pointer: Value) -> None:
    """Prefetch the cache line at `pointer`. An invalid address does not fault."""
    line, reading, locality, data = builder.bitcast(pointer, I8.as_pointer()), I32(0), I32(3), I32(1)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), line, reading, locality, data)


@contextmanager
def loop(builder: Builder, count: Value) -> Iterator[Value]:
    with cgutils.for_range(builder, I64(count) if isinstance(count, int) else count) as counter:
        yield counter.index


def variable(builder: Builder, value: Value) -> Value:
    """A mutable local, initialized to `value`. LLVM promotes it to registers."""
    slot = cgutils.alloca_once(builder, value.type)
    builder.store(value, slot)
    return slot


def fields(builder: Builder, record: Value) -> Sequence[Value]:
    """The fields of an LLVM tuple value, or of a Python tuple, whose fields may be constants."""
    return record if isinstance(record, tuple) else list(cgutils.unpack_tuple(builder, record))
