"""Translates regular expressions into a subset that every grammar engine reads the same way.

Where Python and ECMAScript disagree, as on `\\w`, the translation matches what both match. What no automaton
can express (look-around, back-references, word boundaries) is widened, and left to a check.
"""

import re
import string
from re import _parser  # type: ignore[attr-defined]
from typing import Any, NamedTuple

import regex

from forkwright.grammar.patterns.matching import compile_pattern, measure
from forkwright.grammar.patterns.syntax import Node, ParsedPattern, parse, reporting_errors

ANY_CHARACTER = r"[\s\S]"

_PLAIN_CHARACTERS = "a0A" + string.printable + "éя中"
_ENDLESS_DIGITS = re.compile(r"\(\?:\[?[\d-]+\]?\)\{\d+,\}")
_NARROW = {"DIGIT": "0-9", "WORD": "0-9A-Za-z_", "SPACE": r"\u0009-\u000d\u0020"}
"""The ASCII members of each class, which is what the class generates."""
_WIDE = {
    "DIGIT": r"\p{Nd}",
    "WORD": r"\p{L}\p{N}_",
    "SPACE": "\\u0009-\\u000d\\u001c-\\u0020\x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff",
}
"""The Unicode members of each class, which is what its negation avoids."""


class Pattern(NamedTuple):
    """A translated regex, with a short `example` that probably matches it.

    `text` must match a whole string. Unless it is `exact`, it also matches strings that the original does
    not. `size` counts its items with repetitions unrolled, which is what compiling it for a check costs.
    """

    text: str
    example: str = ""
    exact: bool = True
    size: int = 0

    def has_endless_digits(self) -> bool:
        return bool(_ENDLESS_DIGITS.search(self.text))


def literal(text: str) -> str:
    """Escape text for use in a regex. It avoids `\\x`, after which xgrammar consumes every hex digit."""
    return "".join(c if c.isalnum() or not c.isascii() else f"\\u{ord(c):04x}" for c in text)


def translate(pattern: str, *, whole: bool) -> Pattern:
    """Translate a pattern that must match a `whole` string, or else anywhere in it. Raises `GrammarError`."""
    with reporting_errors(pattern):
        compile_pattern(pattern)  # First, since it enforces the size limit.
        return _Translator(parse(pattern)).translate(padded=not whole)._replace(size=measure(pattern).size)


class _Translator:
    def __init__(self, parsed: ParsedPattern) -> None:
        self._parsed = parsed
        self._properties = parsed.properties
        self._groups: dict[int, Pattern] = {}

    def translate(self, padded: bool) -> Pattern:
        return self._group(self._parsed.nodes, self._parsed.flags, 0, padded, padded)

    def _group(
        self, items: Any, flags: int, outer_flags: int, left: bool | None, right: bool | None
    ) -> Pattern:
        inner = self._sequence(list(items), flags, left, right)
        if (flags ^ outer_flags) & re.IGNORECASE:
            switch = "i" if flags & re.IGNORECASE else "-i"
            return inner._replace(text=f"(?{switch}:{inner.text})", exact=False)
        return inner

    def _sequence(self, items: list[Node], flags: int, left: bool | None, right: bool | None) -> Pattern:
        """Translate consecutive items.

        `left` and `right` say whether arbitrary text may come on that side. They are None if that side is not
        an edge of the whole pattern.
        """
        while left is not None and items and _is_anchor(items[0], "AT_BEGINNING"):
            items, left = items[1:], False
        while right is not None and items and _is_anchor(items[-1], "AT_END"):
            items, right = items[:-1], False
        parts = [
            self._item(item, flags, left if index == 0 else None, right if index == len(items) - 1 else None)
            for index, item in enumerate(items)
        ] or [_pad(Pattern(""), left or right, None)]
        return Pattern(
            "".join(part.text for part in parts),
            "".join(part.example for part in parts),
            all(part.exact for part in parts),
        )

    def _item(self, item: Node, flags: int, left: bool | None, right: bool | None) -> Pattern:
        operation, argument = item
        match operation.name:
            case "SUBPATTERN":
                number, added, removed, items = argument
                self._groups[number] = self._group(items, (flags | added) & ~removed, flags, left, right)
                return self._groups[number]
            case "BRANCH":
                return _either([self._sequence(list(items), flags, left, right) for items in argument[1]])
            case "ATOMIC_GROUP":
                return self._sequence(list(argument), flags, left, right)._replace(exact=False)
            case _:
                return _pad(self._atom(operation.name, argument, flags), left, right)

    def _atom(self, operation: str, argument: Any, flags: int) -> Pattern:
        match operation:
            case "LITERAL" if argument not in self._properties and not _is_surrogate(argument):
                return Pattern(literal(chr(argument)), chr(argument))
            case "LITERAL" | "NOT_LITERAL":
                return self._class([(_parser.LITERAL, argument)], negated=operation == "NOT_LITERAL")
            case "IN":
                negated = argument[0][0] is _parser.NEGATE
                return self._class(argument[negated:], negated)
            case "ANY":
                return Pattern(ANY_CHARACTER if flags & re.DOTALL else r"[^\n]", "a")
            case "MAX_REPEAT" | "MIN_REPEAT" | "POSSESSIVE_REPEAT":
                repeat = self._repeat(argument[0], argument[1], list(argument[2]), flags)
                return repeat._replace(exact=False) if operation == "POSSESSIVE_REPEAT" else repeat
            case "GROUPREF" if argument in self._groups:
                return self._groups[argument]._replace(exact=False)
            case "GROUPREF_EXISTS":
                branches = [self._sequence(list(items or ()), flags, None, None) for items in argument[1:]]
                return _either(branches)._replace(exact=False)
            case "ASSERT" | "ASSERT_NOT" | "AT" | "FAILURE":
                return Pattern("", exact=False)
            case _:
                return Pattern(f"{ANY_CHARACTER}*", exact=False)

    def _repeat(self, least: int, most: int, items: list[Node], flags: int) -> Pattern:
        body = self._sequence(items, flags, None, None)
        counts = f"{least}," if most == _parser.MAXREPEAT else f"{least},{most}"
        return Pattern(f"(?:{body.text}){{{counts}}}" if body.text else "", body.example * least, body.exact)

    def _class(self, items: list[Node], negated: bool) -> Pattern:
        categories = {argument.name for operation, argument in items if operation is _parser.CATEGORY}
        if not negated and any(name.replace("_", "_NOT_") in categories for name in categories):
            return Pattern(ANY_CHARACTER, "a")
        members = "".join(self._member(operation.name, argument, negated) for operation, argument in items)
        if not members:
            return Pattern(ANY_CHARACTER, "a") if negated else Pattern(r"[^\s\S]")
        if len(items) == 1 and members.startswith("[^"):  # Not every engine reads a class inside a class.
            members, negated = members[2:-1], not negated
        text = f"[^{members}]" if negated else f"[{members}]"
        example = regex.search(text, _PLAIN_CHARACTERS + members, regex.VERSION1)
        return Pattern(text, example[0] if example else "")

    def _member(self, operation: str, argument: Any, negated: bool) -> str:
        if operation == "CATEGORY":
            name, complement = argument.name.rpartition("_")[2], "NOT" in argument.name
            members = (_NARROW if complement == negated else _WIDE)[name]
            return f"[^{members}]" if complement else members
        if argument in self._properties:
            return self._properties[argument]
        first, last = argument if operation == "RANGE" else (argument, argument)
        first, last = 0xE000 if _is_surrogate(first) else first, 0xD7FF if _is_surrogate(last) else last
        if first >= last:
            return literal(chr(first)) if first == last else ""
        return f"{literal(chr(first))}-{literal(chr(last))}"


def _either(options: list[Pattern]) -> Pattern:
    return Pattern(
        f"(?:{'|'.join(option.text for option in options)})",
        min((option.example for option in options), key=len),
        all(option.exact for option in options),
    )


def _pad(pattern: Pattern, left: bool | None, right: bool | None) -> Pattern:
    anything = f"{ANY_CHARACTER}*"
    return pattern._replace(text=anything * bool(left) + pattern.text + anything * bool(right))


def _is_anchor(item: Node, kind: str) -> bool:
    return item[0] is _parser.AT and item[1].name.startswith(kind)


def _is_surrogate(code: int) -> bool:
    return 0xD800 <= code <= 0xDFFF
