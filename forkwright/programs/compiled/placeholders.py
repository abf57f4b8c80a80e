"""The strings that stand for unknown text while a program is traced, and how they are found again.

Python joins strings without telling anyone, so a marker has to be real text. A program is traced twice:
once with plain markers, and once with markers that nearly any string method would change.
"""

import re
import string
from collections.abc import Iterable
from dataclasses import dataclass

from forkwright.protocol import compiled
from forkwright.protocol.errors import CompileError

ADVICE = "Serve the program by name (forkwright serve --programs FILE.py), or run it with fw.connect."

SIGIL = "\ufdd0"
"""A noncharacter, which Unicode keeps for a program's own use."""

_NUMBER = re.compile(f"{SIGIL}([0-9]{{1,9}})\ufdd1")
_LONG_MARKERS = 64
_PADDING = "Aa 0" * 2**15
"""So that cutting a text to a length shows. Only the first markers are long, to bound the memory."""


@dataclass(frozen=True)
class Member:
    """One of a list's items, which may be used only to join them all."""

    items: compiled.Reference
    index: int


Meaning = compiled.Reference | compiled.Formatted | Member


class Placeholders:
    def __init__(self, touchy: bool, words: Iterable[str] = ()) -> None:
        """`words` are the program's own strings, which it might look for in a text or replace."""
        self.list_length = 3 if touchy else 2
        self._before = " \nAa" if touchy else ""
        self._after = f"{string.printable}É{' '.join(words)}\n\n  Zz.\n " if touchy else ""
        self._made: list[tuple[str, Meaning]] = []

    def make(self, meaning: Meaning) -> str:
        padding = _PADDING if self._after and len(self._made) < _LONG_MARKERS else ""
        marker = f"{self._before}{SIGIL}{len(self._made)}\ufdd1{padding}{self._after}"
        self._made.append((marker, meaning))
        return marker

    def read(self, text: str) -> str | compiled.TextExpression:
        """The text as its literal pieces and what the markers between them mean."""
        pieces = self._joined([piece for piece in self._split(str.__str__(text)) if piece != ""])
        if any(isinstance(piece, str) and SIGIL in piece for piece in pieces):
            raise _altered()
        return compiled.TextExpression(tuple(pieces)) if SIGIL in str.__str__(text) else str.__str__(text)

    def _split(self, text: str) -> Iterable[str | Meaning]:
        end = 0
        while found := _NUMBER.search(text, end):
            number, start = int(found[1]), found.start() - len(self._before)
            if number >= len(self._made) or start < end or not text.startswith(self._made[number][0], start):
                raise _altered()
            marker, meaning = self._made[number]
            yield from (text[end:start], meaning)
            end = start + len(marker)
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


def _altered() -> CompileError:
    return CompileError(
        "The program changes or inspects text that holds an argument or a generated value, as .upper(), "
        f".strip(), slices and !r do. Only plain f-string fields, + and str.join can be compiled. {ADVICE}"
    )
