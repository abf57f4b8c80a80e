"""A SIMD vector of sixteen floats for kernels written in Python. Scalars broadcast, as in numpy."""

import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, lower_cast, models, register_model, type_callable

from forkwright.kernels.cpu import emit, host
from forkwright.kernels.cpu.compiler import FLOATS, compiled, primitive
from forkwright.kernels.cpu.emit import FLOAT_VECTOR, I8, I16, I32, I64, INTEGER_VECTOR, LANES, Builder, Value

Vector: TypeAlias = Any

LOG2_E = math.log2(math.e)

_ZEROS = emit.constant(FLOAT_VECTOR, 0.0)
_FLUSH_SUBNORMALS = 0x8040
"""The flush-to-zero and denormals-are-zero bits of x86's MXCSR register."""


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, bits: int) -> None:
        super().__init__(f"Vector{bits}")
        self.bits = bits


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: _VectorType) -> None:
        super().__init__(manager, kind, FLOAT_VECTOR if kind.bits == 32 else emit.vector_of(ir.IntType(1)))


VECTOR, CONDITION = _VectorType(32), _VectorType(1)


@lower_cast(types.Number, _VectorType)  # type: ignore[untyped-decorator]
def _number_to_vector(context: Any, builder: Builder, kind: Any, _vector: Any, number: Value) -> Value:
    return emit.splat(builder, context.cast(builder, number, kind, types.float32))


def _define(operations: list[Any], result: Any, code: Callable[..., Value], operand: Any = VECTOR) -> None:
    """Define a binary operator. Unlike `overload`, it emits inline code and compiles no function per use."""

    def resolve(left: Any, right: Any) -> Any:
        return result if operand in (left, right) else None

    def generate(context: Any, builder: Builder, signature: Any, values: Any) -> Value:
        pairs = zip(values, signature.args, strict=True)
        return code(builder, *(context.cast(builder, value, kind, operand) for value, kind in pairs))

    for operation in operations:
        type_callable(operation)(lambda _context: resolve)
        for kinds in ((operand, operand), (operand, types.Number), (types.Number, operand)):
            lower_builtin(operation, *kinds)(generate)


_define([operator.add, operator.iadd], VECTOR, lambda builder, left, right: builder.fadd(left, right))
_define([operator.sub], VECTOR, lambda builder, left, right: builder.fsub(left, right))
_define([operator.mul], VECTOR, lambda builder, left, right: builder.fmul(left, right))
_define([operator.truediv], VECTOR, lambda builder, left, right: builder.fdiv(left, right))
_define([operator.gt], CONDITION, lambda builder, left, right: builder.fcmp_ordered(">", left, right))
_define([operator.le], CONDITION, lambda builder, left, right: builder.fcmp_ordered("<=", left, right))
_define([operator.and_], CONDITION, lambda builder, left, right: builder.and_(left, right), CONDITION)


@primitive(VECTOR, VECTOR)
def splat(_builder: Builder, number: Value) -> Value:
    return number


@primitive(VECTOR)
def lane_numbers(_builder: Builder) -> Value:
    return ir.Constant(FLOAT_VECTOR, [float(lane) for lane in range(LANES)])


@primitive(VECTOR, FLOATS)
def load(builder: Builder, pointer: Value) -> Value:
    return emit.read(builder, pointer, FLOAT_VECTOR)


@primitive(types.void, FLOATS, VECTOR)
def store(builder: Builder, pointer: Value, vector: Value) -> None:
    emit.write(builder, pointer, vector)


@primitive(VECTOR, VECTOR, types.int64)
def first_lanes(builder: Builder, vector: Value, count: Value) -> Value:
    """Zero the lanes from `count` on. It may be negative, or more than a vector has."""
    return builder.select(_lanes_below(builder, count), vector, _ZEROS)


@primitive(VECTOR, FLOATS, types.int64)
def load_first(builder: Builder, pointer: Value, count: Value) -> Value:
    """Like `first_lanes(load(pointer), count)`, but it reads no memory past those lanes."""
    loaded = emit.variable(builder, _ZEROS)
    # Masked loads and stores are slow without AVX-512, so whole vectors avoid them.
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, partial):
        with whole:
            builder.store(emit.read(builder, pointer, FLOAT_VECTOR), loaded)
        with partial:
            arguments = pointer, I32(1), _lanes_below(builder, count), _ZEROS
            builder.store(
                emit.call(builder, f"llvm.masked.load.v{LANES}f32.p0", FLOAT_VECTOR, *arguments), loaded
            )
    return builder.load(loaded)


@primitive(types.void, FLOATS, VECTOR, types.int64)
def store_first(builder: Builder, pointer: Value, vector: Value, count: Value) -> None:
    """Store only the lanes below `count`."""
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, partial):
        with whole:
            emit.write(builder, pointer, vector)
        with partial:
            arguments = vector, pointer, I32(1), _lanes_below(builder, count)
            emit.call(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), *arguments)


def _lanes_below(builder: Builder, count: Value) -> Value:
    numbers = ir.Constant(INTEGER_VECTOR, list(range(LANES)))
    return builder.icmp_signed("<", numbers, emit.splat(builder, builder.trunc(count, I32)))


@primitive(types.void, FLOATS, VECTOR)
def store_int16(builder: Builder, pointer: Value, vector: Value) -> None:
    """Round to int16 and store, in half the space of the floats. NaN becomes an arbitrary integer."""
    _store_rounded(builder, pointer, vector, I16)


@primitive(types.void, FLOATS, VECTOR)
def store_int8(builder: Builder, pointer: Value, vector: Value) -> None:
    _store_rounded(builder, pointer, vector, I8)


def _store_rounded(builder: Builder, pointer: Value, vector: Value, kind: Any) -> None:
    integers = builder.bitcast(builder.fadd(vector, emit.constant(FLOAT_VECTOR, _ROUNDER)), INTEGER_VECTOR)
    emit.write(builder, pointer, builder.trunc(integers, emit.vector_of(kind)))


@primitive(types.void, FLOATS, types.int32)
def store_bits(builder: Builder, pointer: Value, integer: Value) -> None:
    """Store an int32 in the place of a float."""
    emit.write(builder, pointer, integer)


@primitive(types.void, None)
def prefetch(builder: Builder, pointer: Value) -> None:
    emit.prefetch(builder, pointer)


@primitive(VECTOR, VECTOR, VECTOR, VECTOR)
def multiply_add(builder: Builder, first: Value, second: Value, addend: Value) -> Value:
    return emit.multiply_add(builder, first, second, addend)


@primitive(VECTOR, CONDITION, VECTOR, VECTOR)
def where(builder: Builder, condition: Value, chosen: Value, otherwise: Value) -> Value:
    return builder.select(condition, chosen, otherwise)


@primitive(VECTOR, VECTOR, VECTOR)
def maximum(builder: Builder, first: Value, second: Value) -> Value:
    """The lane-wise maximum. Where either is NaN, the result is `second`."""
    return _larger(builder, first, second)


@primitive(types.boolean, CONDITION)
def any_lane(builder: Builder, condition: Value) -> Value:
    return builder.icmp_unsigned("!=", builder.bitcast(condition, I16), I16(0))


@primitive(CONDITION, types.int32)
def lanes_of_bits(builder: Builder, bits: Value) -> Value:
    own = builder.and_(emit.splat(builder, bits), ir.Constant(INTEGER_VECTOR, [1 << n for n in range(LANES)]))
    return builder.icmp_unsigned("!=", own, emit.constant(INTEGER_VECTOR, 0))


@primitive(types.float32, VECTOR)
def total(builder: Builder, vector: Value) -> Value:
    return _reduce(builder, vector, builder.fadd)


@primitive(types.float32, VECTOR)
def largest(builder: Builder, vector: Value) -> Value:
    return _reduce(builder, vector, lambda first, second: _larger(builder, first, second))


def _larger(builder: Builder, first: Value, second: Value) -> Value:
    return builder.select(builder.fcmp_ordered(">", first, second), first, second)


def _reduce(builder: Builder, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    while (half := vector.type.count // 2) > 0:
        low, high = (emit.shuffle(builder, vector, range(start, start + half)) for start in (0, half))
        vector = combine(low, high)
    return builder.extract_element(vector, I32(0))


@primitive(types.int32)
def flush_subnormals(builder: Builder) -> Value:
    """Make this thread treat subnormals as zero, if they are slow here. Returns the mode to restore."""
    slot = emit.variable(builder, I32(0))
    if host.IS_X86:
        emit.call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), builder.bitcast(slot, I8.as_pointer()))
    mode = builder.load(slot)
    _set_float_mode(builder, builder.or_(mode, I32(_FLUSH_SUBNORMALS)))
    return mode


@primitive(types.void, types.int32)
def restore_float_mode(builder: Builder, mode: Value) -> None:
    _set_float_mode(builder, mode)


def _set_float_mode(builder: Builder, mode: Value) -> None:
    if host.IS_X86:
        slot = builder.bitcast(emit.variable(builder, mode), I8.as_pointer())
        emit.call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), slot)


# Adding this shifts the fraction out of a float32, so the sum's lowest bits are the nearest integer.
_ROUNDER = 1.5 * 2**23
_EXPONENT_BIAS = 127
EXPONENT_LIMIT = 80.0


@compiled
def nearest_whole(vector: Vector) -> Vector:
    return (vector + _ROUNDER) - _ROUNDER


@primitive(VECTOR, VECTOR)
def exp2(builder: Builder, power: Value) -> Value:
    """`2 ** power`, up to `EXPONENT_LIMIT`. Below its negative the result is 0, to avoid slow subnormals."""

    def number(value: float) -> Value:
        return emit.constant(FLOAT_VECTOR, value)

    rounded = builder.fadd(power, number(_ROUNDER + _EXPONENT_BIAS))
    fraction = builder.fsub(power, builder.fsub(rounded, number(_ROUNDER + _EXPONENT_BIAS)))
    exponent = builder.shl(builder.bitcast(rounded, INTEGER_VECTOR), emit.constant(INTEGER_VECTOR, 23))
    series, *coefficients = (number(math.log(2) ** n / math.factorial(n)) for n in range(6, -1, -1))
    for coefficient in coefficients:
        series = emit.multiply_add(builder, series, fraction, coefficient)
    result = builder.fmul(series, builder.bitcast(exponent, FLOAT_VECTOR))
    return builder.select(builder.fcmp_ordered("<", power, number(-EXPONENT_LIMIT)), number(0.0), result)


@compiled
def sigmoid(vector: Vector) -> Vector:
    power = vector * -LOG2_E
    return 1.0 / (1.0 + exp2(where(power > EXPONENT_LIMIT, EXPONENT_LIMIT, power)))


@compiled
def magnitude(vector: Vector) -> Vector:
    return maximum(0.0 - vector, vector)
