"""Terminals for JSON strings and property names, in which a character may be spelled as an escape."""

import re
from collections.abc import Iterator, Sequence

from forkwright.grammar.patterns import Pattern
from forkwright.grammar.schema.formats import CLASS
from forkwright.grammar.schema.forms import ESCAPABLE, UNREACHABLE_COUNT, String
from forkwright.grammar.schema.lark.characters import (
    ALL,
    USUALLY_ESCAPED,
    Characters,
    characters_of,
    complement,
    in_either_case,
    spellings,
    union,
    with_property,
)
from forkwright.grammar.schema.lark.definitions import Definitions, quoted, repeated
from forkwright.grammar.work import WorkBudget

_CHARACTER = r"\\u[0-9a-f]{4}|\\.|."
_PATTERN_PART = re.compile(rf"\(\?-?i?:|\{{[\d,]+\}}|{CLASS}|{_CHARACTER}", re.DOTALL)
_CLASS_MEMBER = re.compile(
    rf"(?P<inner>{CLASS})|(?P<property>\\[pP]\{{.*?\}})|(?P<first>{_CHARACTER})(?:-(?P<last>{_CHARACTER}))?",
    re.DOTALL,
)
_NO_REPEATS = ("{0}", "{0,0}")
"""Counts that Lark refuses."""
_QUOTE = quoted('"')
_STEPS_PER_RANGE = 4
_STEPS_PER_PROPERTY = 1000


class Strings:
    """Defines string terminals.

    Where the text is free, any character may be a `\\u` escape. Elsewhere printable ASCII has fewer
    spellings, so that it can be fast-forwarded, and so that a backslash is offered only where it is useful.
    """

    def __init__(self, definitions: Definitions, work: WorkBudget) -> None:
        self.may_hang = False
        """Whether a terminal holds a user's pattern or an intersection, whose compilation is not bounded."""
        self._definitions = definitions
        self._work = work
        self._atoms: dict[tuple[str, bool, bool], str] = {}
        self._literal_characters: dict[str, str] = {}

    def value(self, form: String) -> str:
        parts = [self._matching(pattern, is_name=False) for pattern in form.all_patterns]
        if form.least or form.most < UNREACHABLE_COUNT or not parts:
            parts.append(self._of_length(ALL, form.least, form.most))
        self.may_hang |= bool(form.patterns) or len(parts) > 1
        return parts[0] if len(parts) == 1 else self._definitions.terminal(" & ".join(parts))

    def literal(self, text: str) -> str:
        """An expression for the string `text`."""
        if not ESCAPABLE.search(text):
            return quoted(f'"{text}"')
        parts = (
            self._literal_character(part) if index % 2 else quoted(part)
            for index, part in enumerate(ESCAPABLE.split(text))
            if part
        )
        return " ".join([_QUOTE, *parts, _QUOTE])

    def undeclared_name(
        self, pattern: Pattern | None, names: Sequence[str], others: Sequence[Pattern]
    ) -> str:
        """A name that matches `pattern`, if there is one, is not in `names` and matches none of `others`.

        Both sides of the difference have the same spellings, or an escape could disguise an excluded name.
        """
        self.may_hang |= bool(pattern or others)
        excluded = [self.literal(name) for name in names]
        excluded += [self._matching(other, is_name=True) for other in others]
        if pattern:
            name = self._matching(pattern, is_name=True)
        else:
            name = self._of_length(USUALLY_ESCAPED if excluded else ALL, 0, UNREACHABLE_COUNT)
        return self._definitions.terminal(f"{name} & ~({' | '.join(excluded)})") if excluded else name

    def _of_length(self, escaped: Characters, least: int, most: float) -> str:
        character = self._definitions.terminal(spellings(ALL, escaped))
        return self._definitions.terminal(f"{_QUOTE} {repeated(character, least, most)} {_QUOTE}")

    def _literal_character(self, character: str) -> str:
        if character not in self._literal_characters:
            self._work.spend()
            regex = spellings(characters_of(character), USUALLY_ESCAPED)
            self._literal_characters[character] = self._definitions.terminal(regex)
        return self._literal_characters[character]

    def _matching(self, pattern: Pattern, is_name: bool) -> str:
        parts = iter(_PATTERN_PART.findall(pattern.text))
        return self._definitions.terminal(f"{_QUOTE} {self._group(parts, False, is_name)} {_QUOTE}")

    def _group(self, parts: Iterator[str], ignores_case: bool, is_name: bool) -> str:
        """Translate a pattern's parts up to the end of the current group."""
        options: list[list[str]] = [[]]
        for part in parts:
            if part == ")":
                break
            if part == "|":
                options.append([])
            elif part[0] in "*+?{":
                options[-1][-1] = '""' if part in _NO_REPEATS else options[-1][-1] + part
            elif part[0] == "(":
                flag = {"(?i:": True, "(?-i:": False}.get(part, ignores_case)
                options[-1].append(self._group(parts, flag, is_name))
            else:
                options[-1].append(self._atom(part, ignores_case, is_name))
        return self._definitions.terminal(" | ".join(" ".join(items) or '""' for items in options))

    def _atom(self, text: str, ignores_case: bool, is_name: bool) -> str:
        """The terminal for a pattern's character or class."""
        key = text, ignores_case, is_name
        if key not in self._atoms:
            members = self._class(text, ignores_case) if text[0] == "[" else _range(text, None, ignores_case)
            self._work.spend(_STEPS_PER_RANGE * len(members))
            is_free = not is_name and text[0] == "[" and any(stop > 0x80 for _, stop in members)
            self._atoms[key] = self._definitions.terminal(
                spellings(members, ALL if is_free else USUALLY_ESCAPED)
            )
        return self._atoms[key]

    def _class(self, text: str, ignores_case: bool) -> Characters:
        is_negated = text[1] == "^"
        body = text[1 + is_negated : -1]
        ranges = [*ALL] if body == r"\s\S" else []
        for member in _CLASS_MEMBER.finditer("" if ranges else body):
            if member["inner"]:
                ranges += self._class(member[0], ignores_case)
            elif member["property"]:
                self._work.spend(_STEPS_PER_PROPERTY)
                ranges += (
                    in_either_case(with_property(member[0])) if ignores_case else with_property(member[0])
                )
            else:
                ranges += _range(member["first"], member["last"], ignores_case)
        return complement(union(ranges)) if is_negated else union(ranges)


def _range(first: str, last: str | None, ignores_case: bool) -> Characters:
    members = ((_code_point(first), _code_point(last or first) + 1),)
    return in_either_case(members) if ignores_case else members


def _code_point(text: str) -> int:
    if text.startswith(r"\u"):
        return int(text[2:], 16)
    return ord("\n" if text == r"\n" else text[-1])
