"""The search for a short, valid ending of a text."""

import string
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from forkwright.grammar.engines.base import Matcher
from forkwright.grammar.history import MatcherHistory
from forkwright.grammar.masks import allows
from forkwright.grammar.reader import END, Reader, Violation
from forkwright.grammar.vocabulary import Vocabulary

_GUESSES = 96
"""How many blind bytes and failed checks a search may take."""
_PIECES = 2048
_SEARCH_INTERVAL = 8
_BYTE_ORDER = bytes(
    dict.fromkeys(b'"}])>0a1A' + (string.punctuation + string.printable).encode() + bytes(range(256)))
)


def first_ending(trail: MatcherHistory) -> tuple[int, ...] | None:
    ending = _Search(trail.matcher, trail.vocabulary).ending(trail.last.reader, b"")
    return (trail.healing.token, *ending) if ending is not None and trail.healing else ending


def next_ending(trail: MatcherHistory, token: int, room: int) -> tuple[int, ...] | None:
    """An ending after `token`, which the trail has just taken. Mostly the last one still serves."""
    old, reader = trail.steps[-2].ending, trail.last.reader
    if old and old[0] == token:
        return old[1:]
    search = _Search(trail.matcher, trail.vocabulary)
    if old is not None and len(old) < room and search.is_ending(reader, trail.text, old):
        return old
    # A search that failed is slow, and would mostly fail again at once.
    if old is None and room % _SEARCH_INTERVAL:
        return None
    return search.ending(reader, trail.text)


class _Point(NamedTuple):
    text: bytes
    reader: Reader
    fed: int
    """How many tokens the matcher took to get here from the point before."""
    pieces: Iterator[bytes]


class _Search:
    """Depth first: the reader's suggestions, then any byte. The matcher is left where it was found."""

    def __init__(self, matcher: Matcher, vocabulary: Vocabulary) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary
        self._guesses = 0
        self._visits: Counter[bytes] = Counter()

    def is_ending(self, reader: Reader, text: bytes, tokens: tuple[int, ...]) -> bool:
        if not (point := self._step(reader, text, self._vocabulary.join(tokens) + END)):
            return False
        self._matcher.roll_back(point.fed)
        return True

    def ending(self, reader: Reader, text: bytes) -> tuple[int, ...] | None:
        path = [_Point(text, reader, 0, self._pieces(reader, text))]
        try:
            whole = self._extend(path)
        finally:
            self._matcher.roll_back(sum(point.fed for point in path))
        if whole is None:
            return None
        rest = whole[len(text) :]
        spellings = (self._vocabulary.spell(rest), self._vocabulary.spell_greedily(rest))
        return min((tokens for tokens in spellings if tokens is not None), key=len, default=None)

    def _extend(self, path: list[_Point]) -> bytes | None:
        while path and len(path) < _PIECES and self._guesses < _GUESSES:
            here = path[-1]
            if (piece := next(here.pieces, None)) is None:
                self._matcher.roll_back(path.pop().fed)
                self._guesses += 1
            elif point := self._step(here.reader, here.text, piece):
                path.append(point)
                if piece.endswith(END):
                    return point.text
        return None

    def _step(self, reader: Reader, text: bytes, piece: bytes) -> _Point | None:
        """Takes the piece if the matcher and the checks allow it."""
        data = piece.removesuffix(END)
        tokens = self._vocabulary.spell_bytewise(data)
        if tokens is None or not self._matcher.accepts(tokens):
            return None
        self._matcher.advance(tokens)
        try:
            if data == piece or self._matcher.can_end():
                after = reader.read(text + data, len(text))
                if data != piece:
                    after.end(text + data)
                return _Point(text + data, after, len(tokens), self._pieces(after, text + data))
        except Violation:
            self._guesses += 1
        self._matcher.roll_back(len(tokens))
        return None

    def _pieces(self, reader: Reader, text: bytes) -> Iterator[bytes]:
        if self._matcher.can_end():
            yield END
        yield from reader.suggestions(text)
        if forced := self._matcher.forced_tokens():
            yield self._vocabulary.join(forced)
            return
        mask, barred, tokens = self._matcher.mask(), reader.barred(text), self._vocabulary.byte_tokens
        options = [b for b in _BYTE_ORDER if tokens[b] >= 0 and allows(mask, tokens[b]) and b not in barred]
        # The same options again suggest a loop in the grammar, so each visit starts with another of them.
        visits = self._visits[bytes(options)]
        self._visits[bytes(options)] += 1
        for index in range(len(options)):
            self._guesses += len(options) > 1
            yield bytes([options[(visits + index) % len(options)]])
