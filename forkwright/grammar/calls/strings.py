"""Lark terminals for strings that are not JSON's: Python's, raw text between markers, and bare keys."""

from collections.abc import Sequence

from forkwright.grammar.calls.syntax import Wrapper
from forkwright.grammar.patterns import literal
from forkwright.grammar.schema.forms import ESCAPABLE, String
from forkwright.grammar.schema.lark.characters import (
    ALL,
    Characters,
    characters_of,
    hexadecimal,
    intersection,
    spellings,
    union,
)
from forkwright.grammar.schema.lark.definitions import Definitions, quoted
from forkwright.grammar.schema.lark.strings import Strings
from forkwright.grammar.work import WorkBudget

ANY_TEXT = "/(?s:.*)/"
NOTHING = r"/[^\s\S]/"

_ANY_BYTES = f"(~{NOTHING})"
"""llguidance sees at once that its complement is empty. For `ANY_TEXT` it would search."""
_PYTHON_STRING = r"""/"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'/"""
_RAW_IN_PYTHON = union(characters_of('"\n\r\t'))
_UNPRINTABLE_BYTES = ((0, 0x20), (0x7F, 0x100))
_ASTRAL = ((0x10000, 0x110000),)
_LONG_MINIMUM = 64


class _Intersected(Strings):
    """Strings whose terminals are intersections, which are slow to compile if the other side is large."""

    def _bodies(self, form: String) -> list[str]:
        self.may_hang |= bool(form.all_patterns) or form.least > _LONG_MINIMUM
        return super()._bodies(form)


class PythonStrings(_Intersected):
    """Strings in either kind of quotes, with Python's escapes or JSON's. Line breaks may be unescaped."""

    def literal(self, text: str) -> str:
        if not ESCAPABLE.search(text):
            return self._definitions.terminal(" | ".join(quoted(mark + text + mark) for mark in "\"'"))
        return self._enclosed(" ".join(map(self._literal_character, text)))

    def _enclosed(self, body: str) -> str:
        either = self._definitions.terminal(rf""""\"" {body} "\"" | "'" {body} "'" """)
        return self._definitions.terminal(f"{either} & {_PYTHON_STRING}")

    def _spellings(self, characters: Characters, escaped: Characters) -> str:
        options = [spellings(characters, escaped)]
        if raw := intersection(characters, _RAW_IN_PYTHON):
            options.append(_class(raw))
        if intersection(characters, characters_of("'")):
            options.append(quoted(r"\'"))
        for letter, digits, reach in (("x", 2, _UNPRINTABLE_BYTES), ("U", 8, _ASTRAL)):
            if members := intersection(characters, reach):
                options.append(rf"/\\{letter}{hexadecimal(members, digits)}/")
        return " | ".join(options)


class RawStrings(_Intersected):
    """Text as it is, up to the first closing marker. It never starts like a longer one of `openings`."""

    def __init__(
        self, definitions: Definitions, work: WorkBudget, wrapper: Wrapper, openings: Sequence[str] = ()
    ) -> None:
        super().__init__(definitions, work)
        self._wrapper = wrapper
        self._longer = [one for one in openings if one.startswith(wrapper.opening) and one != wrapper.opening]

    def value(self, form: String) -> str:
        return self._enclosed(" & ".join(f"({body})" for body in self._bodies(form)))

    def literal(self, text: str) -> str:
        opening, closing = self._wrapper
        is_plain = (text + closing).index(closing) == len(text) and not self._longer
        return quoted(opening + text + closing) if is_plain else self._enclosed(quoted(text))

    def starting_with_bracket(self) -> str:
        return self._enclosed(rf"/[\[{{]/ {ANY_TEXT}")

    def _enclosed(self, body: str) -> str:
        """The markers stay outside the intersection: inside it, a large `maxLength` exhausts the lexer."""
        opening, closing = self._wrapper
        unwanted = [f"{_ANY_BYTES} {quoted(closing)} {_ANY_BYTES}"]
        # The text must not end in a part of the marker that the marker's own start would complete.
        overlaps = (at for at in range(1, len(closing)) if closing.startswith(closing[at:]))
        unwanted += [f"{_ANY_BYTES} {quoted(closing[:at])}" for at in overlaps]
        unwanted += [f"{quoted(one.removeprefix(opening))} {_ANY_BYTES}" for one in self._longer]
        text = f"(({body}) & ~({' | '.join(unwanted)}))"
        return self._definitions.terminal(f"{quoted(opening)} {text} {quoted(closing)}")

    def _spellings(self, characters: Characters, escaped: Characters) -> str:
        return _class(intersection(characters, ALL))


class BareKeys(Strings):
    """Keys with no quotes, after `before`. One that the schema does not name has none of `reserved`."""

    def __init__(self, definitions: Definitions, work: WorkBudget, before: str, reserved: str) -> None:
        super().__init__(definitions, work)
        self._before = before
        self._unreserved = rf"/[^\s{literal(reserved)}][^\n{literal(reserved)}]*/"

    def literal(self, text: str) -> str:
        return quoted(self._before + text)

    def _enclosed(self, body: str) -> str:
        return self._definitions.terminal(f"{quoted(self._before)} (({body}) & {self._unreserved})")

    def _spellings(self, characters: Characters, escaped: Characters) -> str:
        return _class(intersection(characters, ALL))


def _class(characters: Characters) -> str:
    ranges = "".join(rf"\x{{{start:x}}}-\x{{{stop - 1:x}}}" for start, stop in characters)
    return f"/[{ranges}]/" if ranges else NOTHING
