"""A context-free grammar as flat rules, with the limits on its size.

Each parenthesized group is a rule of its own, so no code recurses, however deep the groups are nested.
"""

import heapq
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

from forkwright.protocol.errors import GrammarError

MAX_ITEMS = 100_000
MAX_COUNT = 1_000_000
MAX_SHORTEST_TEXT = 100_000

NO_TOKENS = "token references are not supported, since a grammar constrains text: write the text in quotes"

_UNICODE_SCALARS = ((0, 0xD7FF), (0xE000, 0x10FFFF))
_OPERATORS = {"?": (0, 1), "*": (0, None), "+": (1, None)}


class CharacterClass(NamedTuple):
    """Sorted, disjoint, inclusive ranges of the code points that UTF-8 can encode."""

    ranges: tuple[tuple[int, int], ...]

    @classmethod
    def of(cls, ranges: Iterable[tuple[int, int]], negated: bool = False) -> Self:
        gaps = _gaps(ranges)
        clipped = (
            (max(first, low), min(last, high))
            for first, last in (gaps if negated else _gaps(gaps))
            for low, high in _UNICODE_SCALARS
        )
        return cls(tuple((first, last) for first, last in clipped if first <= last))


class Item(NamedTuple):
    """Literal text, a character class or a rule's number, repeated. `most` is None if there is no bound."""

    symbol: str | CharacterClass | int
    least: int = 1
    most: int | None = 1


Rules = dict[int, list[list[Item]]]
"""Each rule's alternatives, by its number. The start rule is 0."""


class RuleError(Exception):
    """A fault in a grammar. The reader, which knows the position, converts it with `error_at`."""


class RuleBuilder:
    """Collects rules from a reader that calls it once for each token."""

    def __init__(self, start: str) -> None:
        self.rules: Rules = {}
        self._numbers: dict[str | int, int] = {start: 0}
        self._open: list[int] = []
        """The rule being read, and then its unclosed groups."""
        self._items = 0

    def define(self, name: str) -> None:
        """Start a rule, which replaces any earlier one of that name."""
        self._open = [self._number(name)]
        self.rules[self._open[0]] = [[]]

    def add(self, item: Item) -> None:
        self._count_item()
        self._alternatives()[-1].append(item)

    def refer(self, name: str) -> None:
        self.add(Item(self._number(name)))

    def add_alternative(self) -> None:
        self._count_item()
        self._alternatives().append([])

    def open_group(self) -> None:
        group = self._new_rule([])
        self.add(Item(group))
        self._open.append(group)

    def close_group(self) -> None:
        if len(self._open) < 2:
            raise RuleError("this bracket closes nothing")
        self._open.pop()

    def apply_operator(self, operator: str) -> None:
        self.repeat(*_OPERATORS[operator])

    def repeat(self, least: int, most: int | None) -> None:
        if most is not None and least > most:
            raise RuleError(f"a repetition's minimum, {least}, is above its maximum, {most}")
        if not (sequence := self._alternatives()[-1]):
            raise RuleError("there is nothing to repeat")
        item = sequence.pop()
        symbol = item.symbol if (item.least, item.most) == (1, 1) else self._new_rule([item])
        self.add(Item(symbol, least, most))

    def _alternatives(self) -> list[list[Item]]:
        if not self._open:
            raise RuleError("expected a rule's name and its definition")
        return self.rules[self._open[-1]]

    def _number(self, name: str | int) -> int:
        return self._numbers.setdefault(name, len(self._numbers))

    def _new_rule(self, sequence: list[Item]) -> int:
        number = self._number(len(self._numbers))
        self.rules[number] = [sequence]
        return number

    def _count_item(self) -> None:
        self._items += 1
        if self._items > MAX_ITEMS:
            raise RuleError(f"the grammar is too large: it has over {MAX_ITEMS} items")


def error_at(text: str, position: int, syntax: str, cause: object) -> GrammarError:
    lines = re.split(r"\r\n?|\n", text[:position])
    return GrammarError(f"{syntax} error at line {len(lines)}, column {len(lines[-1]) + 1}: {cause}")


def parse_count(digits: str) -> int:
    if len(digits) > 20 or int(digits) > MAX_COUNT:
        raise RuleError(f"the repetition count {digits:.20} is too large: the limit is {MAX_COUNT}")
    return int(digits)


def shortest_lengths(rules: Rules) -> dict[int, int]:
    """The length of each rule's shortest text, by Dijkstra's algorithm. Rules that match nothing are absent.

    Raises `GrammarError` if some alternative's is over the limit, which bounds how much text can be forced.
    """
    lengths: dict[int, int] = {}
    ready: list[tuple[int, int]] = []
    waiting: dict[int, list[tuple[int, list[Item], set[int]]]] = defaultdict(list)

    def measure(rule: int, sequence: list[Item]) -> None:
        if all(_can_match(item, lengths) for item in sequence if item.least):
            heapq.heappush(ready, (_shortest_length(sequence, lengths), rule))

    for rule, alternatives in rules.items():
        for sequence in alternatives:
            needed = set(references(item for item in sequence if item.least))
            for other in needed:
                waiting[other].append((rule, sequence, needed))
            if not needed:
                measure(rule, sequence)
    while ready:
        length, measured = heapq.heappop(ready)
        lengths.setdefault(measured, length)
        for rule, sequence, needed in waiting.pop(measured, ()):
            needed.remove(measured)
            if not needed:
                measure(rule, sequence)
    return lengths


def pruned(rules: Rules) -> Rules:
    """The rules that the start rule reaches, less the parts that match nothing.

    An engine would let the model start such a part, and then have no token to allow.
    """
    lengths = shortest_lengths(rules)
    if 0 not in lengths:
        raise GrammarError("the grammar matches no text: its start rule can never end")
    kept: Rules = {}
    pending = [0]
    while pending:
        if (rule := pending.pop()) not in kept:
            kept[rule] = [
                [
                    item
                    for item in sequence
                    if item.most != 0 and item.symbol != "" and _can_match(item, lengths)
                ]
                for sequence in rules[rule]
                if all(_can_match(item, lengths) for item in sequence if item.least)
            ]
            pending += references(item for sequence in kept[rule] for item in sequence)
    return kept


def references(items: Iterable[Item]) -> Iterator[int]:
    return (item.symbol for item in items if isinstance(item.symbol, int))


def _can_match(item: Item, lengths: dict[int, int]) -> bool:
    if isinstance(item.symbol, int):
        return item.symbol in lengths
    return isinstance(item.symbol, str) or bool(item.symbol.ranges)


def _shortest_length(sequence: list[Item], lengths: dict[int, int]) -> int:
    length = sum(item.least * _length(item, lengths) for item in sequence if item.least)
    if length > MAX_SHORTEST_TEXT:
        raise GrammarError(
            f"the grammar is too large: a part of it needs over {MAX_SHORTEST_TEXT} characters"
        )
    return length


def _length(item: Item, lengths: dict[int, int]) -> int:
    if isinstance(item.symbol, int):
        return lengths[item.symbol]
    return len(item.symbol) if isinstance(item.symbol, str) else 1


def _gaps(ranges: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """The sorted ranges of 32-bit numbers that are in none of `ranges`."""
    start = 0
    for first, last in sorted((first, last) for first, last in ranges if first <= last):
        if first > start:
            yield start, first - 1
        start = max(start, last + 1)
    yield start, 2**32
