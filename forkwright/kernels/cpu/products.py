"""Integer dot products, in the best instructions that the processor has for each kind of operand.

All of them are exact, so they differ only in speed.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from forkwright.kernels.cpu import arm, emit, host
from forkwright.kernels.cpu.emit import BYTE_VECTOR, I32, INTEGER_VECTOR, LANES, PAIR_VECTOR, Builder, Value
from forkwright.kernels.cpu.tiles import Step, Tile

_INT16_LIMIT = 2**15 - 1


@dataclass(frozen=True)
class Products:
    accumulate: Callable[[Tile, Iterable[Step]], None]
    steps: int = 1
    """`accumulate` is quickest when it gets a multiple of this many steps."""


def _one_at_a_time(add: Callable[[Builder, Value, Value, Value], Value]) -> Products:
    def accumulate(tile: Tile, steps: Iterable[Step]) -> None:
        for words, vectors in steps:
            tile.accumulate(words, vectors, add)

    return Products(accumulate)


def _x86_parts() -> int:
    return 1 if "avx512bw" in host.FEATURES else 2


def _vnni(builder: Builder, instruction: str, sums: Value, first: Value, second: Value) -> Value:
    name = f"llvm.x86.avx512.{instruction}.{512 // _x86_parts()}"
    return emit.call_in_parts(builder, name, _x86_parts(), INTEGER_VECTOR, sums, first, second)


def _sum_pairs(builder: Builder, first: Value, second: Value) -> Value:
    """Multiply int16 by int16, and add each lane's two products."""
    operands = [builder.bitcast(each, PAIR_VECTOR) for each in (first, second)]
    if host.HAS_PAIR_PRODUCTS:
        name = "llvm.x86.avx512.pmaddw.d.512" if _x86_parts() == 1 else "llvm.x86.avx2.pmadd.wd"
        return emit.call_in_parts(builder, name, _x86_parts(), INTEGER_VECTOR, *operands)
    wide = builder.mul(*(builder.sext(each, emit.vector_of(I32, 2 * LANES)) for each in operands))
    return builder.add(*(emit.shuffle(builder, wide, range(odd, 2 * LANES, 2)) for odd in (0, 1)))


def add_pair_products(builder: Builder, words: Value, weights: Value, sums: Value) -> Value:
    if host.HAS_VNNI:
        return _vnni(builder, "vpdpwssd", sums, words, builder.bitcast(weights, INTEGER_VECTOR))
    return builder.add(sums, _sum_pairs(builder, words, weights))


def _add_with_vnni(builder: Builder, words: Value, codes: Value, sums: Value) -> Value:
    return _vnni(builder, "vpdpbusd", sums, codes, words)


def _add_with_maddubs(builder: Builder, words: Value, codes: Value, shorts: Value) -> Value:
    name = "llvm.x86.avx512.pmaddubs.w.512" if _x86_parts() == 1 else "llvm.x86.avx2.pmadd.ub.sw"
    operands = (builder.bitcast(each, BYTE_VECTOR) for each in (codes, words))
    return builder.add(shorts, emit.call_in_parts(builder, name, _x86_parts(), PAIR_VECTOR, *operands))


def _through_int16(most_steps: int) -> Products:
    """`vpmaddubsw` gives int16, which are added up for as long as they cannot overflow."""

    def accumulate(tile: Tile, steps: Iterable[Step]) -> None:
        shorts, ones = Tile(tile.builder, tile.height, tile.halves), emit.constant(PAIR_VECTOR, 1)

        def widen() -> None:
            for cell in tile.cells:
                tile.set(*cell, add_pair_products(tile.builder, ones, shorts.sum(*cell), tile.sum(*cell)))

        for count, (words, vectors) in enumerate(steps):
            if count % most_steps == 0:
                if count:
                    widen()
                shorts.clear(emit.constant(PAIR_VECTOR, 0))
            shorts.accumulate(words, vectors, _add_with_maddubs)
        widen()

    return Products(accumulate, most_steps)


def int16_products() -> Products:
    return _one_at_a_time(add_pair_products)


def int8_products(largest_code: int, largest_value: int) -> Products | None:
    """For rows of int8 and unsigned codes. None if the processor does these no faster than int16."""
    if host.HAS_VNNI:
        return _one_at_a_time(_add_with_vnni)
    if "i8mm" in host.FEATURES:
        return Products(arm.accumulate_with_smmla, steps=32)
    if host.HAS_SIGNED_DOT:
        return _one_at_a_time(arm.add_with_sdot)
    steps = _INT16_LIMIT // (2 * largest_code * largest_value)
    return _through_int16(min(8, 1 << steps.bit_length() - 1)) if steps and host.HAS_PAIR_PRODUCTS else None


def int8_bias(largest_code: int) -> int:
    """What to subtract from codes before `int8_products`, since Arm's instructions take signed bytes."""
    return 128 if host.HAS_SIGNED_DOT and largest_code > 127 else 0


def widen_codes(builder: Builder, codes: Value) -> list[Value]:
    """Split a vector of four bytes in each lane into two vectors of two int16."""
    octets, zeros = builder.bitcast(codes, BYTE_VECTOR), emit.constant(BYTE_VECTOR, 0)
    zero = BYTE_VECTOR.count
    orders = (
        [index for at in range(first, zero, 4) for index in (at, zero, at + 1, zero)] for first in (0, 2)
    )
    return [builder.bitcast(emit.shuffle(builder, octets, order, zeros), INTEGER_VECTOR) for order in orders]
