"""Sets of characters, and the regex for every way to spell one of them in a JSON string."""

from collections.abc import Iterable
from functools import cache, lru_cache

import numpy as np
import regex

Characters = tuple[tuple[int, int], ...]
"""Sorted and disjoint ranges of code points. Each includes its start and excludes its stop."""

_CODE_POINTS = 0x110000
_FIRST_ASTRAL = 0x10000
_HIGH_SURROGATES, _LOW_SURROGATES, _SURROGATE_COUNT = 0xD800, 0xDC00, 0x400
_LARGEST_FOLDED_RANGE = 1024
_HEX_DIGITS = [*"0123456789", "aA", "bB", "cC", "dD", "eE", "fF"]
_SHORT_ESCAPES = dict(zip('"\\/\b\f\n\r\t', ['"', r"\\", r"\/", *"bfnrt"], strict=True))

ALL: Characters = ((0, 0xD800), (0xE000, _CODE_POINTS))
"""Every code point but the surrogates."""


def union(ranges: Iterable[tuple[int, int]]) -> Characters:
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(ranges):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], stop)
        else:
            merged.append((start, stop))
    return tuple(merged)


def complement(characters: Characters) -> Characters:
    edges = [0, *(edge for one in characters for edge in one), _CODE_POINTS]
    return tuple((start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True) if start < stop)


def intersection(one: Characters, other: Characters) -> Characters:
    return complement(union(complement(one) + complement(other)))


def characters_of(text: Iterable[str]) -> Characters:
    return union((ord(character), ord(character) + 1) for character in text)


def in_either_case(characters: Characters) -> Characters:
    """Add the other case of each letter. Large ranges are skipped, since they hold both cases already."""
    ranges = (range(*one) for one in characters if one[1] - one[0] <= _LARGEST_FOLDED_RANGE)
    swapped = (chr(code).swapcase() for codes in ranges for code in codes)
    return union(characters + characters_of(other for other in swapped if len(other) == 1))


@lru_cache(64)
def with_property(escape: str) -> Characters:
    """The characters that an escape such as `\\p{Lu}` matches."""
    return tuple(found.span() for found in regex.finditer(f"{escape}+", _every_character(), concurrent=True))


_UNESCAPED = intersection(ALL, complement(union([(0, 0x20), *characters_of('"\\')])))
USUALLY_ESCAPED = union([(0, 0x20), (0x7F, _CODE_POINTS), *characters_of("\"\\&'+<=>`")])
"""The characters of `forms.ESCAPABLE` that are written as `\\uXXXX`, which is all but the slash."""


@lru_cache(4096)
def spellings(characters: Characters, escaped: Characters) -> str:
    """A Lark regex for one of `characters`, as itself or as an escape. Only `escaped` may be `\\uXXXX`."""
    unescaped = "".join(
        rf"\x{{{start:x}}}-\x{{{stop - 1:x}}}" for start, stop in intersection(characters, _UNESCAPED)
    )
    short = "".join(
        letter for one, letter in _SHORT_ESCAPES.items() if any(a <= ord(one) < b for a, b in characters)
    )
    options = [f"[{unescaped}]"] * bool(unescaped) + [rf"\\[{short}]"] * bool(short)
    options += _unicode_escapes(intersection(intersection(characters, escaped), ALL))
    return f"/{'|'.join(options)}/" if options else r"/[^\s\S]/"


def _unicode_escapes(characters: Characters) -> list[str]:
    basic = intersection(characters, ((0, _FIRST_ASTRAL),))
    astral = intersection(characters, ((_FIRST_ASTRAL, _CODE_POINTS),))
    return [*([rf"\\u{hexadecimal(basic, 4)}"] if basic else []), *_surrogate_pairs(astral)]


@lru_cache(64)
def _surrogate_pairs(astral: Characters) -> tuple[str, ...]:
    first_high = _HIGH_SURROGATES - _FIRST_ASTRAL // _SURROGATE_COUNT
    pairs = (
        (
            union((first_high + block, first_high + block + 1) for block in blocks),
            tuple((_LOW_SURROGATES + start, _LOW_SURROGATES + stop) for start, stop in offsets),
        )
        for offsets, blocks in _blocks(astral, _SURROGATE_COUNT).items()
    )
    return tuple(rf"\\u{hexadecimal(highs, 4)}\\u{hexadecimal(lows, 4)}" for highs, lows in pairs)


@lru_cache(4096)
def hexadecimal(numbers: Characters, digits: int) -> str:
    """A regex for the numbers in hexadecimal, with that many digits, in either case."""
    if not digits:
        return ""
    options = [
        f"[{''.join(_HEX_DIGITS[digit] for digit in firsts)}]{hexadecimal(rests, digits - 1)}"
        for rests, firsts in _blocks(numbers, 16 ** (digits - 1)).items()
    ]
    return options[0] if len(options) == 1 else f"(?:{'|'.join(options)})"


def _blocks(numbers: Characters, size: int) -> dict[Characters, list[int]]:
    """Cut the numbers into blocks of `size`. Returns the blocks' indices, grouped by the offsets in them."""
    offsets: dict[int, list[tuple[int, int]]] = {}
    for start, stop in numbers:
        for block in range(start // size, (stop - 1) // size + 1):
            base = block * size
            offsets.setdefault(block, []).append((max(start - base, 0), min(stop - base, size)))
    groups: dict[Characters, list[int]] = {}
    for block, ranges in offsets.items():
        groups.setdefault(tuple(ranges), []).append(block)
    return groups


@cache
def _every_character() -> str:
    return np.arange(_CODE_POINTS, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
