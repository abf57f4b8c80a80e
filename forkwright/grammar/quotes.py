"""Keeps a string of the format `quote` to text that stands in a source.

The source differs in every call, so it is no part of the compiled grammar. Readers check what is written, and
the mask here keeps the model from trying what would fail. It may allow too much, but never too little.
"""

import codecs
import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from forkwright.grammar.masks import mask_of
from forkwright.grammar.vocabulary import Vocabulary
from forkwright.protocol.step import Mask

QUOTE_FORMAT = "quote"

_WHOLE_ESCAPES = re.compile(rb"(?:[^\\]++|\\[^u]|\\u[dD][89abAB]\w\w\\u\w{4}|\\u(?![dD][89abAB])\w{4})*+")
_DRAFTED_BYTES = 48

_Spelling = Callable[[str], bytes]


class OpenQuote(NamedTuple):
    """A string that has begun, and that must be a quote."""

    written: bytes
    """Its content so far, as in JSON."""
    others: tuple[str, ...] = ()
    """Strings that the schema lists beside the quote."""
    closing: bytes = b'"'
    """The first byte of what ends it."""
    is_raw: bool = False
    """Whether the model writes it without escapes."""


def _plain(text: str) -> bytes:
    return json.dumps(text, ensure_ascii=False)[1:-1].encode()


def _ascii(text: str) -> bytes:
    return json.dumps(text)[1:-1].encode()


def _upper_ascii(text: str) -> bytes:
    return re.sub(
        rb"(\\u)(\w{4})|\\.", lambda one: one[1] + one[2].upper() if one[1] else one[0], _ascii(text)
    )


def _in_single_quotes(text: str) -> bytes:
    return _plain(text).replace(rb"\"", b'"').replace(b"'", rb"\'")


class Source:
    """The text that one call's quotes come from. Each query takes time linear in its length."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.mask = lru_cache(64)(self._mask)
        self._spelled = lru_cache(8)(lambda spelling, others: b"\xff".join(map(spelling, (text, *others))))
        self._spellings = [_plain] if text.isascii() else [_plain, _ascii, _upper_ascii]

    def continues(self, quote: OpenQuote) -> bool:
        """Whether what is written is the start of some quote."""
        whole, partial = _split(quote.written)
        if not any(whole in text for text in (self.text, *quote.others)):
            return False
        if not partial or partial.startswith(b"\\"):  # An escape is checked once it is whole.
            return True
        return _plain(whole) + partial in self._spelled(_plain, quote.others)

    def next_token(self, quote: OpenQuote, vocabulary: Vocabulary) -> int | None:
        """The token with which the source goes on, as a draft."""
        data, ends = next(self._matches(quote))
        end = next(ends, None) if quote.written else None
        tokens = None if end is None else vocabulary.tokenize(data[end : end + _DRAFTED_BYTES])
        return tokens[0] if tokens else None

    def _mask(self, quote: OpenQuote, vocabulary: Vocabulary) -> Mask:
        pieces = {b""}.union(*(_pieces(data, ends, vocabulary) for data, ends in self._matches(quote)))
        closers = vocabulary.by_text_before(quote.closing)
        tokens = [token for piece in pieces for token in closers.get(piece, ())]
        tokens += [token for piece in pieces if (token := vocabulary.token_for(piece)) is not None]
        return mask_of(tokens, vocabulary.size)

    def _matches(self, quote: OpenQuote) -> Iterator[tuple[bytes, Iterator[int]]]:
        """For each way to spell the source: its bytes, and where the written text ends in them."""
        whole, partial = _split(quote.written)
        spellings: list[_Spelling] = [str.encode] if quote.is_raw else list(self._spellings)
        for spelling in spellings + [_in_single_quotes] * (quote.closing == b"'"):
            data = self._spelled(spelling, quote.others)
            yield data, _ends(spelling(whole) + partial, data)


def _split(written: bytes) -> tuple[str, bytes]:
    """The characters that are complete, and the start of an escape or of a character's bytes."""
    escapes = _WHOLE_ESCAPES.match(written)
    assert escapes
    text, used = codecs.utf_8_decode(escapes[0], "replace", False)
    return json.loads(f'"{text}"', strict=False), written[used:]


def _ends(part: bytes, data: bytes) -> Iterator[int]:
    at = -1
    while (at := data.find(part, at + 1)) >= 0:
        yield at + len(part)


def _pieces(data: bytes, starts: Iterable[int], vocabulary: Vocabulary) -> set[bytes]:
    """The texts at these offsets, at each length that a token could have."""
    found: set[bytes] = set()
    alive, length = list(starts), 1
    while alive:
        pieces = {data[at : at + length] for at in alive}
        found |= pieces
        growing = {piece for piece in pieces if len(piece) == length and vocabulary.has_longer(piece)}
        alive, length = [at for at in alive if data[at : at + length] in growing], length + 1
    return found
