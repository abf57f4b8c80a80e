"""Reads a translated pattern into a tree, whose leaves are sets of characters."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from forkwright.grammar.patterns import Pattern
from forkwright.grammar.schema.formats import CLASS
from forkwright.grammar.schema.lark.characters import (
    ALL,
    Characters,
    complement,
    in_either_case,
    union,
    with_property,
)
from forkwright.grammar.work import WorkBudget

_CHARACTER = r"\\u[0-9a-f]{4}|\\.|."
_PATTERN_PART = re.compile(rf"\(\?-?i?:|\{{[\d,]+\}}|{CLASS}|{_CHARACTER}", re.DOTALL)
_CLASS_MEMBER = re.compile(
    rf"(?P<inner>{CLASS})|(?P<property>\\[pP]\{{.*?\}})|(?P<first>{_CHARACTER})(?:-(?P<last>{_CHARACTER}))?",
    re.DOTALL,
)
_OPERATORS = {"?": (0, 1), "*": (0, math.inf), "+": (1, math.inf)}
_STEPS_PER_PROPERTY = 1000


class Atom(NamedTuple):
    """A character or a class, as the pattern spells it."""

    text: str
    ignores_case: bool = False

    @property
    def is_class(self) -> bool:
        return self.text[0] == "["

    def characters(self, work: WorkBudget) -> Characters:
        if not self.is_class:
            return self._in_case(_range(self.text, self.text))
        is_negated = self.text[1] == "^"
        body = self.text[1 + is_negated : -1]
        ranges = [*ALL] if body == r"\s\S" else []
        for member in _CLASS_MEMBER.finditer("" if ranges else body):
            if member["inner"]:
                ranges += Atom(member[0], self.ignores_case).characters(work)
            elif member["property"]:
                work.spend(_STEPS_PER_PROPERTY)
                ranges += self._in_case(with_property(member[0]))
            else:
                ranges += self._in_case(_range(member["first"], member["last"] or member["first"]))
        return complement(union(ranges)) if is_negated else union(ranges)

    def _in_case(self, characters: Characters) -> Characters:
        return in_either_case(characters) if self.ignores_case else characters


class Repeat(NamedTuple):
    body: "Term"
    least: int
    most: float


@dataclass(eq=False)
class Group:
    options: list[list["Term"]]


Term = Atom | Repeat | Group


def pattern_tree(pattern: Pattern) -> Group:
    return _group(iter(_PATTERN_PART.findall(pattern.text)), ignores_case=False)


def _group(parts: Iterator[str], ignores_case: bool) -> Group:
    """Read a pattern's parts up to the end of the current group."""
    options: list[list[Term]] = [[]]
    for part in parts:
        if part == ")":
            break
        if part == "|":
            options.append([])
        elif part[0] in "*+?{":
            options[-1][-1] = Repeat(options[-1][-1], *_counts(part))
        elif part[0] == "(":
            options[-1].append(_group(parts, {"(?i:": True, "(?-i:": False}.get(part, ignores_case)))
        else:
            options[-1].append(Atom(part, ignores_case))
    return Group(options)


def _counts(quantifier: str) -> tuple[int, float]:
    if quantifier in _OPERATORS:
        return _OPERATORS[quantifier]
    counts = quantifier[1:-1].split(",")
    return int(counts[0]), int(counts[-1]) if counts[-1] else math.inf


def _range(first: str, last: str) -> Characters:
    return ((_code_point(first), _code_point(last) + 1),)


def _code_point(text: str) -> int:
    if text.startswith(r"\u"):
        return int(text[2:], 16)
    return ord("\n" if text == r"\n" else text[-1])
