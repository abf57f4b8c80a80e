"""Writes a transcript's text for a chat template, escaping what could become a control token.

To escape a character is to replace it with a lone surrogate. Valid text has none, so users cannot forge one.
The text keeps its length, and however a template cuts it, no mark is left beside the template's own tokens.
"""

import re
from collections.abc import Callable, Iterable
from typing import Any

from forkwright.runtime.text.transcript import CUT, Piece, Text, check_text

_FIRST_SURROGATE = 0xDB80
_TAG = re.compile(r"""[<\[][^\s<>\[\]'"]+[>\]]""")


class ControlTokens:
    """Finds and escapes the text of control tokens."""

    def __init__(self, texts: Iterable[str], template_source: str) -> None:
        longest_first = sorted(texts, key=len, reverse=True) or [CUT]
        starts = sorted({text[0] for text in longest_first})
        self._brackets = [start for start in (*starts, "|") if not (start.isalnum() or start.isspace())]
        escapable = enumerate(dict.fromkeys([*starts, "|", "\\"]), _FIRST_SURROGATE)
        self._surrogates = {character: chr(code) for code, character in escapable}
        # Test the first character on its own, so ordinary text skips thousands of alternatives.
        any_of = f"(?=[{re.escape(''.join(starts))}])(?:{'|'.join(map(re.escape, longest_first))})"
        backslashed = "|".join(rf"\\u{ord(surrogate):x}" for surrogate in self._surrogates.values())
        self._token = re.compile(f"({any_of})")
        self._backslashed = re.compile(rf"(?:{backslashed})(?!\\ud[c-f])")
        self._to_escape = re.compile(f"(?={any_of}|{self._backslashed.pattern}).", re.DOTALL)
        tags = sorted(set(_TAG.findall(template_source))) or [CUT]
        self._template_tag = re.compile("(" + "|".join(map(re.escape, tags)) + ")")

    def occur_in(self, text: str) -> bool:
        return self._token.search(text) is not None

    def split(self, text: str) -> list[str]:
        """Split into alternating text and control tokens, starting and ending with text."""
        return self._token.split(text)

    def escape_tokens(self, text: str) -> str:
        """Escape the first character of control tokens, and of what `without_backslashes` would change."""
        return self._to_escape.sub(lambda found: self._surrogates[found[0]], text)

    def escape_brackets(self, text: str) -> str:
        """Escape control tokens, and also the punctuation from which a template could assemble one.

        Tags that the template may look for, such as `</think>`, are left as they are.
        """
        if not any(start in text for start in self._surrogates):
            return text
        parts = self._template_tag.split(self.escape_tokens(text))
        for bracket in self._brackets:
            parts[::2] = [part.replace(bracket, self._surrogates[bracket]) for part in parts[::2]]
        return "".join(parts)

    def unescape(self, text: str) -> str:
        for character, surrogate in self._surrogates.items():
            text = text.replace(surrogate, character)
        return text

    def without_backslashes(self, rendered: str) -> str:
        """Restore the surrogates that a template wrote with backslashes, through `repr` or ASCII JSON."""
        return self._backslashed.sub(lambda found: chr(int(found[0][2:], 16)), rendered)


class Markup:
    """Writes all text that is not the template's own, for one rendering."""

    def __init__(self, escape: Callable[[str], str] = str) -> None:
        self.has_escaped = False
        self._escape = escape

    def write(self, pieces: Iterable[Piece]) -> str:
        return "".join(
            piece.text if isinstance(piece, Text) and piece.raw else self.escape(piece.text)
            for piece in pieces
        )

    def escape(self, value: Any) -> Any:
        """An escaped copy of a string, or of JSON data."""
        if isinstance(value, str):
            check_text(value)
            escaped = self._escape(value)
            self.has_escaped |= escaped != value
            return escaped
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list | tuple) else value
