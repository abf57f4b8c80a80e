"""Compiles patterns for the `regex` package, which runs the checks because it can time out.

That package has syntax of its own (fuzzy matching, counts with spaces), and it unrolls repetitions when it
compiles. So it is never given the user's text, only the parsed tree written out again, once that is measured.
"""

import re
from functools import lru_cache
from typing import Any, NamedTuple

import regex

from forkwright.grammar.patterns.syntax import Node, ParsedPattern, parse, reporting_errors
from forkwright.protocol.errors import GrammarError

MAX_REPEATED_ITEMS = 100_000

_MEMBERS_PER_ITEM = 4
_MAX_SMALL_ITEMS = 1_000
"""An item takes about 300 bytes when compiled, so only a few patterns with more than this many are cached."""

_FLAGS = {"a": re.ASCII, "i": re.IGNORECASE, "m": re.MULTILINE, "s": re.DOTALL}
_REPEAT_SUFFIXES = {"MAX_REPEAT": "", "MIN_REPEAT": "?", "POSSESSIVE_REPEAT": "+"}
_NAMED = {
    "AT_BEGINNING": "^",
    "AT_BEGINNING_STRING": r"\A",
    "AT_BOUNDARY": r"\b",
    "AT_END": "$",
    "AT_END_STRING": r"\Z",
    "AT_NON_BOUNDARY": r"\B",
    "CATEGORY_DIGIT": r"\d",
    "CATEGORY_NOT_DIGIT": r"\D",
    "CATEGORY_NOT_SPACE": r"\S",
    "CATEGORY_NOT_WORD": r"\W",
    "CATEGORY_SPACE": r"\s",
    "CATEGORY_WORD": r"\w",
}


class MeasuredPattern(NamedTuple):
    """A pattern in the `regex` package's syntax, and its number of items with repetitions unrolled."""

    text: str
    size: int = 1


def compile_pattern(pattern: str) -> "regex.Pattern[str]":
    """Compile a pattern for a check. Raises `GrammarError` if it is invalid or too large."""
    with reporting_errors(pattern):
        text, size = measure(pattern)
        return _compile_small(text) if size <= _MAX_SMALL_ITEMS else _compile_large(text)


@lru_cache(512)
def measure(pattern: str) -> MeasuredPattern:
    """Raises `GrammarError` if the pattern is too large, before anything of that size is built."""
    return _CheckWriter(parse(pattern)).write()


def _compile(text: str) -> "regex.Pattern[str]":
    return regex.compile(text, cache_pattern=False)


_compile_small = lru_cache(512)(_compile)
_compile_large = lru_cache(4)(_compile)


class _CheckWriter:
    def __init__(self, parsed: ParsedPattern) -> None:
        self._parsed = parsed
        self._group_sizes: dict[int, int] = {}

    def write(self) -> MeasuredPattern:
        flags = _letters(self._parsed.flags)
        return _join(f"(?{flags})" if flags else "", [self._sequence(self._parsed.nodes)], "", own_size=0)

    def _sequence(self, nodes: list[Node]) -> MeasuredPattern:
        parts = [self._node(operation.name, argument) for operation, argument in nodes]
        return _limited("".join(part.text for part in parts), max(sum(part.size for part in parts), 1))

    def _node(self, operation: str, argument: Any) -> MeasuredPattern:
        match operation:
            case "SUBPATTERN":
                number, added, removed, nodes = argument
                flags = f"{_letters(added)}-{_letters(removed)}".rstrip("-")
                group = _join("(" if number else f"(?{flags}:", [self._sequence(nodes)], ")")
                self._group_sizes[number] = group.size
                return group
            case "BRANCH":
                return _join("(?:", [self._sequence(nodes) for nodes in argument[1]], ")")
            case "ATOMIC_GROUP":
                return _join("(?>", [self._sequence(argument)], ")")
            case "ASSERT" | "ASSERT_NOT":
                opening = f"(?{'<' * (argument[0] < 0)}{'=' if operation == 'ASSERT' else '!'}"
                return _join(opening, [self._sequence(argument[1])], ")")
            case "GROUPREF_EXISTS":
                return _join(
                    f"(?({argument[0]})", [self._sequence(nodes or []) for nodes in argument[1:]], ")"
                )
            case "GROUPREF":  # The mask has a copy of the group in its place.
                return MeasuredPattern(f"\\g<{argument}>", self._group_sizes[argument])
            case "MAX_REPEAT" | "MIN_REPEAT" | "POSSESSIVE_REPEAT":
                least, most, nodes = argument
                return self._repeat(least, most, nodes, _REPEAT_SUFFIXES[operation])
        return self._atom(operation, argument)

    def _atom(self, operation: str, argument: Any) -> MeasuredPattern:
        match operation:
            case "IN":
                members = "".join(self._member(kind.name, value) for kind, value in argument)
                return MeasuredPattern(f"[{members}]", -(-len(argument) // _MEMBERS_PER_ITEM))
            case "NOT_LITERAL":
                return MeasuredPattern(f"[^{self._member('LITERAL', argument)}]")
            case "ANY":
                return MeasuredPattern(".")
            case "FAILURE":
                return MeasuredPattern("(?!)")
        return MeasuredPattern(self._member(operation, argument))

    def _repeat(self, least: int, most: Any, nodes: list[Node], suffix: str) -> MeasuredPattern:
        """The package copies the body for each required repetition, and once for all optional ones."""
        body, is_unbounded = self._sequence(nodes), getattr(most, "name", "") == "MAXREPEAT"
        copies = max(least + (most > least), 1)
        return _limited(
            f"(?:{body.text}){{{least},{'' if is_unbounded else most}}}{suffix}", body.size * copies
        )

    def _member(self, operation: str, argument: Any) -> str:
        match operation:
            case "NEGATE":
                return "^"
            case "RANGE":
                return "-".join(map(_escape, argument))
            case "LITERAL":
                return self._parsed.properties.get(argument) or _escape(argument)
        return _NAMED[argument.name]


def _join(opening: str, options: list[MeasuredPattern], closing: str, own_size: int = 1) -> MeasuredPattern:
    text = opening + "|".join(option.text for option in options) + closing
    return _limited(text, own_size + sum(option.size for option in options))


def _limited(text: str, size: int) -> MeasuredPattern:
    if size > MAX_REPEATED_ITEMS:
        raise GrammarError(f"the pattern repeats more than {MAX_REPEATED_ITEMS} items")
    return MeasuredPattern(text, size)


def _letters(flags: int) -> str:
    return "".join(letter for letter, flag in _FLAGS.items() if flags & flag)


def _escape(code: int) -> str:
    return re.escape(chr(code))
