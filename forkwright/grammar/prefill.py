"""Finds the start of a constrained value in a prefill: the beginning of a reply, given by the client."""

import re
from collections.abc import Iterator

from forkwright.grammar.engines.base import ITEM_SEPARATOR, KEY_SEPARATOR

_MAX_STARTS = 8
_BRACKET_AT_LINE_START = re.compile(r"^[ \t]*[\[{]", re.MULTILINE)
_BRACKET = re.compile(r"[\[{]")
# Whitespace that ends a number or a word is not matched, since dropping it would let the model add digits.
_STRING_OR_SPACING = re.compile(
    r'"(?:[^"\\]|\\.?)*+"?|\s*+([,:])(\s*+)|(?<![\w.])\s++|\s++(?=[\]}])', re.DOTALL
)
_SEPARATORS = {",": ITEM_SEPARATOR, ":": KEY_SEPARATOR}


def json_starts(prefill: str) -> Iterator[str]:
    """What the prefill may hold of a JSON value, with the whitespace that grammars use, longest first.

    The value may follow other text, such as a code fence or a sentence.
    """
    first_bracket = _BRACKET.search(prefill)
    starts = [0, first_bracket.start()] if first_bracket else [0]
    starts += [found.start() for found in _BRACKET_AT_LINE_START.finditer(prefill)]
    for start in list(dict.fromkeys(starts))[:_MAX_STARTS]:
        yield _STRING_OR_SPACING.sub(_respace, prefill[start:])


def _respace(found: re.Match[str]) -> str:
    if not found[1]:
        return found[0] if found[0].startswith('"') else ""
    # After a last comma or colon, the model writes the space as part of its next token.
    return found[1] if found.end() == len(found.string) and not found[2] else _SEPARATORS[found[1]]
