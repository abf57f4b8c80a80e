"""Marks user text and already tokenized spans, so that both can be found in a chat template's output.

The template sees the real text, so its trimming and rewriting still work. The marks are lone surrogates,
which valid text never contains, so users cannot forge them.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from forkwright.runtime.text.transcript import CUT, Piece, Tokens, check_text

ESCAPE = "\ud800"
"""Precedes user text that looks like a control token, so that it is tokenized as plain text."""

_SPAN = re.compile("\ud801([0-9]+)\ud802([^\ud801\ud803]*)\ud803")
_ANY_MARK = re.compile("\ud801[0-9]+\ud802|[\ud800-\ud804]")


def unmarked(text: str) -> str:
    return _ANY_MARK.sub("", text)


class ControlTokens:
    """Finds and escapes the text of control tokens."""

    def __init__(self, texts: Iterable[str]) -> None:
        longest_first = sorted(texts, key=len, reverse=True) or [CUT]
        # Test the first character on its own, so ordinary text skips thousands of alternatives.
        start = "(?=[" + re.escape("".join({text[0] for text in longest_first})) + "])"
        any_of = "|".join(map(re.escape, longest_first))
        self._lookalike = re.compile(f"{start}(?={any_of})")
        self._real = re.compile(f"{start}(?<!{ESCAPE})({any_of})")
        self._backslashed_mark = re.compile(rf"\\ud800(?={any_of})")

    def escape(self, value: Any) -> Any:
        """A copy of a string, or of JSON data, in which nothing will be read as a control token."""
        if isinstance(value, str):
            check_text(value)
            return self._lookalike.sub(ESCAPE, value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list | tuple) else value

    def restore_marks(self, rendered: str) -> str:
        """Restore the marks that a template wrote as backslash escapes, through `repr` or ASCII-only JSON."""
        return self._backslashed_mark.sub(ESCAPE, rendered)

    def split(self, text: str) -> list[str]:
        """Split into alternating text and control tokens, starting and ending with text."""
        return self._real.split(text)


class Markup:
    """Writes and reads the marks for one rendering of a template."""

    def __init__(self, control_tokens: ControlTokens) -> None:
        self.escape = control_tokens.escape
        self.restore_marks = control_tokens.restore_marks
        self._spans: list[Tokens] = []
        self._numbers: dict[int, int] = {}

    def write(self, pieces: Iterable[Piece]) -> str:
        return "".join(map(self._mark, pieces))

    def read(self, rendered: str) -> Iterator[str | Tokens]:
        """Split rendered text into strings and token spans. A span that the template changed becomes text."""
        position = 0
        for found in _SPAN.finditer(rendered):
            span = self._spans[int(found[1])]
            if found[2] == self.escape(span.text):
                yield _ANY_MARK.sub(ESCAPE, rendered[position : found.start()])
                yield span
                position = found.end()
        yield _ANY_MARK.sub(ESCAPE, rendered[position:])

    def _mark(self, piece: Piece) -> str:
        if not isinstance(piece, Tokens):
            return piece.text if piece.raw else str(self.escape(piece.text))
        # A piece keeps its number when it is written again, because renderings are compared.
        number = self._numbers.setdefault(id(piece), len(self._spans))
        self._spans.append(piece)
        return f"\ud801{number}\ud802{self.escape(piece.text)}\ud803"
