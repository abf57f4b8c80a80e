"""Translates regular expressions into a subset that every grammar engine reads the same way.

Where Python and ECMAScript disagree, as on `\\w`, the translation matches what both match. What no automaton
can express (look-around, back-references, word boundaries) is widened, and left to a check.
"""

import re
import string
from re import _parser  # type: ignore[attr-defined]
from typing import Any, NamedTuple

import regex

from forkwright.protocol.errors import GrammarError

MAX_PATTERN_LENGTH = 20_000
MAX_REPEATED_ITEMS = 100_000
ANY_CHARACTER = r"[\s\S]"

_PLAIN_CHARACTERS = "a0A" + string.printable + "éя中"
_DIALECT = re.compile(
    r"""(?P<property> \\[pP]\{[\w=]+\} )
      | (?P<hyphen> \\[dswDSW]- | -(?=\\[dswDSW]) )
      | (?P<posix> \[:[a-z]+:\] ) (?=[^\[\]]*(?:\]|\[:))
      | (?P<name> \(\?<(?=\w) )
      | (?P<end> \\z )
      | \\.""",
    re.DOTALL | re.VERBOSE,
)
_ENDLESS_DIGITS = re.compile(r"\(\?:\[?[\d-]+\]?\)\{\d+,\}")
_POSIX = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "blank": r" \t",
    "digit": "0-9",
    "lower": "a-z",
    "space": r" \t-\r",
    "upper": "A-Z",
    "xdigit": "0-9A-Fa-f",
}
_FIRST_PLACEHOLDER = 0x10F000
_NARROW = {"DIGIT": "0-9", "WORD": "0-9A-Za-z_", "SPACE": r"\u0009-\u000d\u0020"}
"""The ASCII members of each class, which is what the class generates."""
_WIDE = {
    "DIGIT": r"\p{Nd}",
    "WORD": r"\p{L}\p{N}_",
    "SPACE": "\\u0009-\\u000d\\u001c-\\u0020\x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff",
}
"""The Unicode members of each class, which is what its negation avoids."""

_Item = tuple[Any, Any]


class Pattern(NamedTuple):
    """A translated regex, with a short `example` that probably matches it.

    `text` must match a whole string. Unless it is `exact`, it also matches strings that the original does
    not.
    """

    text: str
    example: str = ""
    exact: bool = True

    def has_endless_digits(self) -> bool:
        return bool(_ENDLESS_DIGITS.search(self.text))


def literal(text: str) -> str:
    """Escape text for use in a regex. It avoids `\\x`, after which xgrammar consumes every hex digit."""
    return "".join(c if c.isalnum() or not c.isascii() else f"\\u{ord(c):04x}" for c in text)


def translate(pattern: str, *, whole: bool) -> Pattern:
    """Translate a pattern that must match a `whole` string, or else anywhere in it. Raises `GrammarError`."""
    if len(pattern) > MAX_PATTERN_LENGTH:
        raise GrammarError(f"the pattern is longer than {MAX_PATTERN_LENGTH} characters")
    try:
        translated = _Translator(pattern).translate(padded=not whole)
        regex.compile(pattern)
    except (re.error, regex.error, FutureWarning, OverflowError, RecursionError) as error:
        raise GrammarError(f"{pattern[:80]!r} is not a valid regular expression: {error}") from None
    return translated


class _Translator:
    def __init__(self, pattern: str) -> None:
        self._properties: dict[int, str] = {}
        self._tree = _parser.parse(_DIALECT.sub(self._into_python, pattern))
        self._groups: dict[int, Pattern] = {}
        self._repeats = 1
        self._items = 0

    def translate(self, padded: bool) -> Pattern:
        return self._group(self._tree, self._tree.state.flags, 0, padded, padded)

    def _into_python(self, found: re.Match[str]) -> str:
        """Rewrite another regex dialect's syntax into what Python's parser accepts."""
        match found.lastgroup:
            case "property":  # Replaced by a private-use character until after parsing.
                placeholder = _FIRST_PLACEHOLDER + len(self._properties)
                self._properties[placeholder] = found[0]
                return chr(placeholder)
            case "hyphen":  # Next to a class, as in [\w-.], it is a literal hyphen.
                return found[0].replace("-", r"\-")
            case "posix":
                if (members := _POSIX.get(found[0][2:-2])) is None:
                    raise re.error(f"the class {found[0]} is not supported")
                return members
            case "name":
                return "(?P<"
            case "end":
                return r"\Z"
        return found[0]

    def _group(
        self, items: Any, flags: int, outer_flags: int, left: bool | None, right: bool | None
    ) -> Pattern:
        inner = self._sequence(list(items), flags, left, right)
        if (flags ^ outer_flags) & re.IGNORECASE:
            switch = "i" if flags & re.IGNORECASE else "-i"
            return inner._replace(text=f"(?{switch}:{inner.text})", exact=False)
        return inner

    def _sequence(self, items: list[_Item], flags: int, left: bool | None, right: bool | None) -> Pattern:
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

    def _item(self, item: _Item, flags: int, left: bool | None, right: bool | None) -> Pattern:
        # The `regex` package, which runs the checks, unrolls counted repeats when it compiles.
        self._items += self._repeats
        if self._items > MAX_REPEATED_ITEMS:
            raise GrammarError(f"the pattern repeats more than {MAX_REPEATED_ITEMS} items")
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
            case "ASSERT" | "ASSERT_NOT":
                self._sequence(list(argument[1]), flags, None, None)  # Only to count its repeats.
                return Pattern("", exact=False)
            case "GROUPREF" if argument in self._groups:
                self._items += len(self._groups[argument].text)
                return self._groups[argument]._replace(exact=False)
            case "AT" | "FAILURE":
                return Pattern("", exact=False)
            case _:
                return Pattern(f"{ANY_CHARACTER}*", exact=False)

    def _repeat(self, least: int, most: int, items: list[_Item], flags: int) -> Pattern:
        outer, self._repeats = self._repeats, self._repeats * max(least, 1)
        body = self._sequence(items, flags, None, None)
        self._repeats = outer
        counts = f"{least}," if most == _parser.MAXREPEAT else f"{least},{most}"
        return Pattern(f"(?:{body.text}){{{counts}}}" if body.text else "", body.example * least, body.exact)

    def _class(self, items: list[_Item], negated: bool) -> Pattern:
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


def _is_anchor(item: _Item, kind: str) -> bool:
    return item[0] is _parser.AT and item[1].name.startswith(kind)


def _is_surrogate(code: int) -> bool:
    return 0xD800 <= code <= 0xDFFF
