"""The part of a constraint that masks do not hold: checks, limits, and the way to an ending."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol, Self

from forkwright.grammar.work import WorkBudget

END = b"\xff"
"""Stands for the end of the text. UTF-8 has no such byte."""

_LONGEST_TAIL = 128


class Violation(Exception):
    """No valid text starts with `prefix`. The fault lies somewhere from `start` on."""

    def __init__(self, reason: str, prefix: bytes, start: int) -> None:
        super().__init__(reason)
        self.prefix = prefix
        self.start = start


class Gap(NamedTuple):
    """The place just after a comma, a colon or an opening bracket, and what the next part may be."""

    mark: bytes
    may_be_number: bool
    is_string: bool


class Reader(Protocol):
    """Follows text that a matcher has accepted. A reader never changes, so forks and rewinds share it."""

    def read(self, text: bytes, start: int) -> Self:
        """The reader after `text[start:]`, or `Violation`."""

    def end(self, text: bytes) -> None:
        """Raise `Violation` if a check fails when the text ends here."""

    def verify(self, text: bytes) -> None:
        """Judge the whole text once more, trusting nothing that was masked."""

    def held(self) -> int | None:
        """The offset from which a later check may yet refuse the text."""

    def barred(self, text: bytes) -> bytes:
        """The bytes with which the next token must not start."""

    def gap(self, text: bytes) -> Gap | None:
        """Whether the text ends where other writers of JSON put other white space."""

    def suggestions(self, text: bytes) -> Iterator[bytes]:
        """Guesses at what leads to an ending soonest, best first."""

    def without_checks(self) -> Self: ...


class TextReader(NamedTuple):
    """Reads text that has no parts. If masks only come near a regular expression, that is `checked`."""

    examples: Sequence[bytes] = ()
    checked: str | None = None

    def read(self, text: bytes, start: int) -> Self:
        return self

    def end(self, text: bytes) -> None:
        if self.checked is not None and not WorkBudget(1).matches(
            self.checked, text.decode(errors="replace")
        ):
            raise Violation(f"the text does not match {self.checked!r}", text + END, 0)

    def verify(self, text: bytes) -> None:
        try:
            text.decode()
        except UnicodeDecodeError:
            raise Violation("the text is not UTF-8", text + END, len(text)) from None

    def held(self) -> int | None:
        return None if self.checked is None else 0

    def barred(self, text: bytes) -> bytes:
        return b""

    def gap(self, text: bytes) -> Gap | None:
        return None

    def suggestions(self, text: bytes) -> Iterator[bytes]:
        for tail in (*remainders(text, self.examples), *tails(self.examples[:1])):
            yield tail + END

    def without_checks(self) -> Self:
        return self._replace(checked=None)


def remainders(written: bytes, examples: Sequence[bytes]) -> Iterator[bytes]:
    return (
        example[len(written) :] for example in examples if example.startswith(written) and example != written
    )


def tails(examples: Sequence[bytes]) -> Iterator[bytes]:
    """Text that has left an example can often still end as the example does."""
    for example in examples:
        yield from (example[-length:] for length in range(1, min(len(example), _LONGEST_TAIL) + 1))
