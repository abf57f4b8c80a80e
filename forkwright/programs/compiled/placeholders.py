"""Placeholder strings that stand for unknown text during tracing, and parsing them back out.

`str.join` and f-strings cannot be intercepted, so a placeholder has to be real text. A program is traced
twice: with plain placeholders, then with sensitive ones that nearly any string method would change.
"""

import re
import string
from collections.abc import Iterable
from dataclasses import dataclass

from forkwright.protocol import compiled
from forkwright.protocol.errors import CompileError

ADVICE = "Serve the program by name (forkwright serve --programs FILE.py), or run it with fw.connect."

SENTINEL = "\ufdd0"
"""Starts each placeholder. It is a noncharacter, which Unicode reserves for internal use."""

_NUMBER = re.compile(f"{SENTINEL}([0-9]{{1,9}})\ufdd1")
_PADDED_PLACEHOLDERS = 64
_PADDING = "Aa 0" * 2**15
"""Makes truncation detectable. Only the first placeholders are padded, to bound memory."""


@dataclass(frozen=True)
class Member:
    """One item of a list of unknown length. It may only be joined with the other items."""

    items: compiled.Reference
    index: int


Meaning = compiled.Reference | compiled.Formatted | Member


class Placeholders:
    def __init__(self, sensitive: bool, words: Iterable[str] = ()) -> None:
        """`words` are the program's string constants, which it might search for or replace in a text."""
        self.list_length = 3 if sensitive else 2
        self._before = " \nAa" if sensitive else ""
        self._after = f"{string.printable}É{' '.join(words)}\n\n  Zz.\n " if sensitive else ""
        self._made: list[tuple[str, Meaning]] = []

    def make(self, meaning: Meaning) -> str:
        padding = _PADDING if self._after and len(self._made) < _PADDED_PLACEHOLDERS else ""
        placeholder = f"{self._before}{SENTINEL}{len(self._made)}\ufdd1{padding}{self._after}"
        self._made.append((placeholder, meaning))
        return placeholder

    def read(self, text: str) -> str | compiled.TextExpression:
        """Split text into its literal pieces and the expressions that its placeholders stand for."""
        pieces = self._joined([piece for piece in self._split(str.__str__(text)) if piece != ""])
        if any(isinstance(piece, str) and SENTINEL in piece for piece in pieces):
            raise _altered_error()
        return compiled.TextExpression(tuple(pieces)) if SENTINEL in str.__str__(text) else str.__str__(text)

    def _split(self, text: str) -> Iterable[str | Meaning]:
        end = 0
        while found := _NUMBER.search(text, end):
            number, start = int(found[1]), found.start() - len(self._before)
            if number >= len(self._made) or start < end or not text.startswith(self._made[number][0], start):
                raise _altered_error()
            placeholder, meaning = self._made[number]
            yield from (text[end:start], meaning)
            end = start + len(placeholder)
        yield text[end:]

    def _joined(
        self, pieces: list[str | Meaning]
    ) -> list[str | compiled.Reference | compiled.Formatted | compiled.Joined]:
        joined: list[str | compiled.Reference | compiled.Formatted | compiled.Joined] = []
        while len(pieces) > 0:
            piece = pieces.pop(0)
            joined.append(self._rest_of_list(piece, pieces) if isinstance(piece, Member) else piece)
        return joined

    def _rest_of_list(self, first: Member, pieces: list[str | Meaning]) -> compiled.Joined:
        separator = pieces[0] if pieces and isinstance(pieces[0], str) else ""
        members = [Member(first.items, index) for index in range(1, self.list_length)]
        expected = [piece for member in members for piece in (separator, member) if piece != ""]
        if first.index != 0 or pieces[: len(expected)] != expected:
            raise CompileError(f"A list that is not known yet can only be given whole to str.join. {ADVICE}")
        del pieces[: len(expected)]
        return compiled.Joined(separator, first.items)


def _altered_error() -> CompileError:
    return CompileError(
        "The program changes or inspects text that holds an argument or a generated value, as .upper(), "
        f".strip(), slices and !r do. Only plain f-string fields, + and str.join can be compiled. {ADVICE}"
    )
