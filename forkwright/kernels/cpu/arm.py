"""Arm's int8 dot products: `sdot`, and `smmla`, which does twice its work on two rows at once.

They are inline assembly because LLVM does not detect these extensions, and refuses their intrinsics without.
"""

from collections.abc import Iterable
from itertools import zip_longest

from llvmlite import binding, ir

from forkwright.kernels.cpu import emit
from forkwright.kernels.cpu.emit import I32, LANES, Builder, Value
from forkwright.kernels.cpu.tiles import Step, Tile

_REGISTER = emit.vector_of(I32, 4)
_STARTS = range(0, LANES, _REGISTER.count)


def _instruction(builder: Builder, extension: str, name: str, *vectors: Value) -> Value:
    """Apply it to each register of the vectors, of which the first has the sums."""
    binding.initialize_native_asmparser()
    text = f".arch_extension {extension}\n{name} $0.4s, $2.16b, $3.16b"
    kind = ir.FunctionType(_REGISTER, 3 * [_REGISTER])
    registers = ([emit.shuffle(builder, each, range(at, at + 4)) for each in vectors] for at in _STARTS)
    return emit.concatenate(builder, [builder.asm(kind, text, "=w,0,w,w", own, False) for own in registers])


def add_with_sdot(builder: Builder, words: Value, codes: Value, sums: Value) -> Value:
    return _instruction(builder, "dotprod", "sdot", sums, words, codes)


def _zip(builder: Builder, first: Value, second: Value, lanes: int) -> list[Value]:
    """`zip1` and `zip2` in each register, on elements that are one or two lanes wide."""
    order = (0, LANES, 1, LANES + 1) if lanes == 1 else (0, 1, LANES, LANES + 1)
    return [
        emit.shuffle(builder, first, (start + half + lane for start in _STARTS for lane in order), second)
        for half in (0, 2)
    ]


def accumulate_with_smmla(tile: Tile, steps: Iterable[Step]) -> None:
    """A register of sums holds two rows by two outputs meanwhile. An odd row or step is left to `sdot`."""
    tops, remaining = range(0, tile.height - 1, 2), iter(steps)

    def swap_quarters() -> None:
        for top in tops:
            for half in range(len(tile.halves)):
                upper, lower = _zip(tile.builder, tile.sum(top, half), tile.sum(top + 1, half), 2)
                tile.set(top, half, upper)
                tile.set(top + 1, half, lower)

    swap_quarters()
    for first, second in zip_longest(remaining, remaining):
        if second is None:
            swap_quarters()
            tile.accumulate(first.words, first.vectors, add_with_sdot)
            return
        _add_two_steps(tile, tops, first, second)
    swap_quarters()


def _add_two_steps(tile: Tile, tops: range, first: Step, second: Step) -> None:
    builder = tile.builder
    halves = [_zip(builder, *pair, 1) for pair in zip(first.vectors, second.vectors, strict=True)]
    for top in tops:
        upper, lower = (_zip(builder, first.words(row), second.words(row), 1)[0] for row in (top, top + 1))
        words = _zip(builder, upper, lower, 2)[0]
        for half, both in enumerate(halves):
            for row, codes in enumerate(both, start=top):
                tile.set(row, half, _instruction(builder, "i8mm", "smmla", tile.sum(row, half), words, codes))
    for row in range(2 * len(tops), tile.height):
        for words, vectors in (first, second):
            for half, codes in enumerate(vectors):
                tile.set(row, half, add_with_sdot(builder, words(row), codes, tile.sum(row, half)))
