"""Readers that check a block of calls by its JSON."""

import copy
from collections.abc import Iterator
from typing import NamedTuple, Self

from msgspec import Struct
from msgspec.structs import replace

from forkwright.grammar.calls.translator import Translator
from forkwright.grammar.quotes import OpenQuote, Source
from forkwright.grammar.reader import CLOSERS, END, Delimiter, OpenNumber, ValueRead, Violation
from forkwright.grammar.schema.partial_number import PartialNumber
from forkwright.grammar.schema.reader import JsonReader

_OTHER_CLOSERS = b")<\n"
"""The bytes that can follow a number in a `CallSyntax`, besides JSON's."""
_TAIL_BYTES = 512


class FramedReader(NamedTuple):
    """Reads JSON between a fixed prefix and suffix. `before` and `after` are their lengths in bytes."""

    inner: JsonReader
    before: int
    after: int

    @property
    def number(self) -> OpenNumber | None:
        return self.inner.number

    def read(self, text: bytes, start: int) -> Self:
        inner = self.inner.read(text, max(start, self.before))
        return self if inner is self.inner else self._replace(inner=inner)

    def check_end(self, text: bytes) -> None:
        self.inner.check_end(text)

    def verify(self, text: bytes) -> None:
        try:
            self.inner.verify(text[self.before : len(text) - self.after])
        except Violation as violation:
            raise Violation(str(violation), text + END, self.before) from None

    def pending_from(self) -> int | None:
        return self.inner.pending_from()

    def blocked_bytes(self, text: bytes) -> bytes:
        return self.inner.blocked_bytes(text)

    def offers_escapes(self) -> bool:
        return self.inner.offers_escapes()

    def in_free_string(self, text: bytes) -> bool:
        return self.inner.in_free_string(text)

    def delimiter(self, text: bytes) -> Delimiter | None:
        return self.inner.delimiter(text) if len(text) > self.before else None

    def ending_hints(self, text: bytes) -> Iterator[bytes]:
        return self.inner.ending_hints(text) if len(text) >= self.before else iter(())

    def without_checks(self) -> Self:
        return self._replace(inner=self.inner.without_checks())

    def has_quotes(self) -> bool:
        return self.inner.has_quotes()

    def with_source(self, source: Source) -> Self:
        return self._replace(inner=self.inner.with_source(source))

    def open_quote(self, text: bytes) -> OpenQuote | None:
        return self.inner.open_quote(text)

    def values(self) -> list[ValueRead]:
        return self.inner.values()


class _Number(PartialNumber):
    def remaining_digits(self) -> None:
        """None, since fast-forward would then choose among JSON's closers only."""


class TranslatingReader(Struct, frozen=True):
    """Reads calls in a `CallSyntax` through their translation. Its offsets are those of the model's text."""

    translator: Translator
    """Never advanced: a read advances a copy."""
    inner: JsonReader
    head: bytes = b""
    tail: bytes = b""
    """The JSON so far is `head + tail`. A reader is kept for each token, so they share the long part."""
    checked_from: int | None = None
    """Where the text starts that a check of `inner` may still reject."""
    length: int = 0
    number: OpenNumber | None = None

    def read(self, text: bytes, start: int) -> Self:
        try:
            return self._read(text)
        except Violation:
            # Find the first byte that fails, so that the ban covers every token with that byte.
            for end in range(start + 1, len(text)):
                self._read(text[:end])
            raise

    def check_end(self, text: bytes) -> None:
        """Every check has run, since the block's JSON ends with a bracket."""

    def verify(self, text: bytes) -> None:
        try:
            self.inner.verify(self.head + self.tail)
        except Violation as violation:
            raise Violation(str(violation), text + END, 0) from None

    def pending_from(self) -> int | None:
        untranslated = self.translator.at if self.translator.at < self.length else None
        starts = (self.checked_from, untranslated, self.number.pending_from if self.number else None)
        return min((start for start in starts if start is not None), default=None)

    def blocked_bytes(self, text: bytes) -> bytes:
        if self.translator.at < self.length:
            return b""
        blocked = self.inner.blocked_bytes(self.head + self.tail)
        return blocked + _OTHER_CLOSERS * (CLOSERS in blocked)

    def offers_escapes(self) -> bool:
        return False

    def in_free_string(self, text: bytes) -> bool:
        """False, since the text itself may spell the end of a value, such as a closing tag."""
        return False

    def delimiter(self, text: bytes) -> Delimiter | None:
        return None

    def ending_hints(self, text: bytes) -> Iterator[bytes]:
        return iter(())

    def without_checks(self) -> Self:
        return replace(self, inner=self.inner.without_checks())

    def has_quotes(self) -> bool:
        return self.inner.has_quotes()

    def with_source(self, source: Source) -> Self:
        return replace(self, inner=self.inner.with_source(source))

    def open_quote(self, text: bytes) -> OpenQuote | None:
        if self.inner.state == "value":
            others = self.inner.beside_quote({"string", "number", "other"})
            return None if others is None else self.translator.undecided_quote(others, text)
        quote = self.inner.open_quote(self.head + self.tail)
        return quote and self.translator.as_written(quote, text)

    def values(self) -> list[ValueRead]:
        """Their offsets are those of the JSON."""
        return self.inner.values()

    def _read(self, text: bytes) -> Self:
        translator, inner, checked_from = copy.copy(self.translator), self.inner, self.checked_from
        written, start = self.head + self.tail, translator.at
        while (output := translator.step(text)) is not None:
            pending, known = inner.pending_from(), len(written)
            written += output
            try:
                inner = inner.read(written, known)
                if inner.state == "in word" and not translator.in_number:
                    inner = inner.read(written + b" ", len(written))
            except Violation as violation:
                raise Violation(
                    str(violation), text, start if checked_from is None else checked_from
                ) from None
            if inner.pending_from() != pending:
                checked_from = None if inner.pending_from() is None else start
            start = translator.at
        head = self.head if len(self.tail) < _TAIL_BYTES else written
        digits = inner.number
        number = digits and _Number(len(text) - len(digits.written), digits.written, digits.forms)
        return type(self)(translator, inner, head, written[len(head) :], checked_from, len(text), number)
