"""The `Reader` interface, which enforces what token masks cannot, and its implementation for plain text."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol, Self

from forkwright.grammar.quotes import OpenQuote, Source
from forkwright.grammar.work import WorkBudget

END = b"\xff"
"""Marks the end of the text in bans and hints. The byte never occurs in UTF-8."""
CLOSERS = b",]}"
"""The bytes that can follow a JSON number."""

_LONGEST_SUFFIX = 128


class Violation(Exception):
    """A check failed: no valid text starts with `prefix`. The invalid part is at or after byte `start`."""

    def __init__(self, reason: str, prefix: bytes, start: int) -> None:
        super().__init__(reason)
        self.prefix = prefix
        self.start = start


class Delimiter(NamedTuple):
    """The comma, colon or opening bracket that the text ends with, and what kind of value may follow it."""

    byte: bytes
    may_be_number: bool
    is_string: bool


class ValueRead(NamedTuple):
    """A JSON value, or a part of one, that has ended."""

    pointer: str
    start: int
    end: int
    is_container: bool = False
    quote: str | None = None
    """Its text, if it is a quote."""


class OpenNumber(Protocol):
    """A JSON number that the text ends in. It is plain if it has no exponent."""

    @property
    def pending_from(self) -> int | None:
        """The offset from which `detours` would roll it back: an integer's point, or a first unfit byte."""

    @property
    def may_end(self) -> bool:
        """False if it is not valid as it stands, and the matcher may not know that."""

    @property
    def start(self) -> int: ...

    def detours(self) -> list[bytes]:
        """The starts of numbers to ban if the model means to end this one here. They are equally long."""

    def respellings(self) -> bytes:
        """The next bytes that lead only to integers or listed numbers which have a plainer spelling."""

    def remaining_digits(self) -> bytes | None:
        """If only one integer starts with its digits and no other number is allowed, the rest of that."""


class Reader(Protocol):
    """Tracks text that the matcher has accepted, runs checks on it, and suggests endings.

    Readers are immutable, so forks and earlier steps of a history can share them.
    """

    @property
    def number(self) -> OpenNumber | None: ...

    def read(self, text: bytes, start: int) -> Self:
        """Return the reader after `text[start:]`, or raise `Violation`."""

    def check_end(self, text: bytes) -> None:
        """Raise `Violation` if a check fails when the text ends here."""

    def verify(self, text: bytes) -> None:
        """Validate the complete text without relying on the masks, or raise `Violation`."""

    def pending_from(self) -> int | None:
        """The byte offset from which a later check may still reject the text. None if no check is pending."""

    def blocked_bytes(self, text: bytes) -> bytes:
        """The bytes that the next token must not start with."""

    def offers_escapes(self) -> bool:
        """Whether a name or a listed string may follow in which a character may also be an escape."""

    def in_free_string(self, text: bytes) -> bool:
        """Whether the text ends in a string that anything may continue, with no check or escape open."""

    def delimiter(self, text: bytes) -> Delimiter | None:
        """The JSON delimiter that the text ends with, if any. A model may want other whitespace there."""

    def ending_hints(self, text: bytes) -> Iterator[bytes]:
        """Continuations that probably lead to a short ending, best first. They may be invalid."""

    def without_checks(self) -> Self: ...

    def has_quotes(self) -> bool:
        """Whether a value that starts here may hold a quote."""

    def with_source(self, source: Source) -> Self: ...

    def open_quote(self, text: bytes) -> OpenQuote | None:
        """The quote that the text ends in, if any."""

    def values(self) -> list[ValueRead]:
        """The JSON values so far, in the order in which they ended."""


class TextReader(NamedTuple):
    """The reader for regexes, choices and EBNF.

    Ending hints are derived from `examples`. `check_pattern` is the regex, if the mask only approximates it.
    """

    examples: Sequence[bytes] = ()
    check_pattern: str | None = None

    @property
    def number(self) -> None:
        return None

    def read(self, text: bytes, start: int) -> Self:
        return self

    def check_end(self, text: bytes) -> None:
        if self.check_pattern is not None and not WorkBudget(1).matches(
            self.check_pattern, text.decode(errors="replace")
        ):
            raise Violation(f"the text does not match {self.check_pattern!r}", text + END, 0)

    def verify(self, text: bytes) -> None:
        try:
            text.decode()
        except UnicodeDecodeError:
            raise Violation("the text is not UTF-8", text + END, len(text)) from None

    def pending_from(self) -> int | None:
        return None if self.check_pattern is None else 0

    def blocked_bytes(self, text: bytes) -> bytes:
        return b""

    def offers_escapes(self) -> bool:
        return False

    def in_free_string(self, text: bytes) -> bool:
        return False

    def delimiter(self, text: bytes) -> Delimiter | None:
        return None

    def ending_hints(self, text: bytes) -> Iterator[bytes]:
        for suffix in (*remainders(text, self.examples), *suffixes(self.examples[:1])):
            yield suffix + END

    def without_checks(self) -> Self:
        return self._replace(check_pattern=None)

    def has_quotes(self) -> bool:
        return False

    def with_source(self, source: Source) -> Self:
        return self

    def open_quote(self, text: bytes) -> None:
        return None

    def values(self) -> list[ValueRead]:
        return []


def remainders(written: bytes, examples: Sequence[bytes]) -> Iterator[bytes]:
    """The rest of each example that starts with `written`."""
    return (
        example[len(written) :] for example in examples if example.startswith(written) and example != written
    )


def suffixes(examples: Sequence[bytes]) -> Iterator[bytes]:
    """The suffixes of each example. Text that diverges from an example can often still end like it."""
    for example in examples:
        yield from (example[-length:] for length in range(1, min(len(example), _LONGEST_SUFFIX) + 1))
