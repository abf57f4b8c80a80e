"""Marks that carry two facts through a chat template: what is users' text, and what is already tokens.

The template sees real text, so that its trimming and rewriting work as its authors meant. The marks are
lone surrogates, which no valid text contains and so nobody can forge.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from forkwright.runtime.text.transcript import CUT, Piece, Tokens, check_text

GUARD = "\ud800"
"""Stands before text that looks like a control token but is not one."""

_SPAN = re.compile("\ud801([0-9]+)\ud802([^\ud801\ud803]*)\ud803")
_ANY_MARK = re.compile("\ud801[0-9]+\ud802|[\ud800-\ud804]")


def unmarked(text: str) -> str:
    return _ANY_MARK.sub("", text)


class ControlTokens:
    """Finds control tokens' text."""

    def __init__(self, texts: Iterable[str]) -> None:
        longest_first = sorted(texts, key=len, reverse=True) or [CUT]
        # Testing the first character apart spares ordinary text a walk through thousands of alternatives.
        start = "(?=[" + re.escape("".join({text[0] for text in longest_first})) + "])"
        any_of = "|".join(map(re.escape, longest_first))
        self._lookalike = re.compile(f"{start}(?={any_of})")
        self._real = re.compile(f"{start}(?<!{GUARD})({any_of})")
        self._escaped_guard = re.compile(rf"\\ud800(?={any_of})")

    def guard(self, value: Any) -> Any:
        """A copy of a string, or of JSON data, in which nothing will be read as a control token."""
        if isinstance(value, str):
            check_text(value)
            return self._lookalike.sub(GUARD, value)
        if isinstance(value, dict):
            return {self.guard(key): self.guard(item) for key, item in value.items()}
        return [self.guard(item) for item in value] if isinstance(value, list | tuple) else value

    def restored(self, rendered: str) -> str:
        """A template that writes data as Python or as ASCII JSON spells the guards out."""
        return self._escaped_guard.sub(GUARD, rendered)

    def split(self, text: str) -> list[str]:
        """Text and control tokens in turn, starting and ending with text."""
        return self._real.split(text)


class Markup:
    """The marks of one rendering."""

    def __init__(self, control_tokens: ControlTokens) -> None:
        self.guard = control_tokens.guard
        self.restored = control_tokens.restored
        self._spans: list[Tokens] = []
        self._numbers: dict[int, int] = {}

    def write(self, pieces: Iterable[Piece]) -> str:
        return "".join(map(self._mark, pieces))

    def read(self, rendered: str) -> Iterator[str | Tokens]:
        """Text and tokens. Tokens whose text the template has changed come back as text."""
        position = 0
        for found in _SPAN.finditer(rendered):
            span = self._spans[int(found[1])]
            if found[2] == self.guard(span.text):
                yield _ANY_MARK.sub(GUARD, rendered[position : found.start()])
                yield span
                position = found.end()
        yield _ANY_MARK.sub(GUARD, rendered[position:])

    def _mark(self, piece: Piece) -> str:
        if not isinstance(piece, Tokens):
            return piece.text if piece.raw else str(self.guard(piece.text))
        # Written twice, a piece must read the same, since renderings are compared.
        number = self._numbers.setdefault(id(piece), len(self._spans))
        self._spans.append(piece)
        return f"\ud801{number}\ud802{self.guard(piece.text)}\ud803"
