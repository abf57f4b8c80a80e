"""Searches for a short valid ending of a partial value, for `on_budget="close"`."""

import string
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from forkwright.grammar.engines.base import Matcher
from forkwright.grammar.history import MatcherHistory
from forkwright.grammar.masks import allows
from forkwright.grammar.reader import END, Reader, Violation
from forkwright.grammar.vocabulary import Vocabulary

_MAX_ATTEMPTS = 96
"""A search gives up after this many unhinted bytes, dead ends and failed checks."""
_MAX_DEPTH = 2048
_SEARCH_INTERVAL = 8
_BYTE_ORDER = bytes(
    dict.fromkeys(b'"}])>0a1A' + (string.punctuation + string.printable).encode() + bytes(range(256)))
)


def first_ending(history: MatcherHistory) -> tuple[int, ...] | None:
    """The tokens of a short valid value, before any token is generated. None if the search fails."""
    ending = _Search(history.matcher, history.vocabulary).ending(history.last.reader, b"")
    return (history.healing.token, *ending) if ending is not None and history.healing else ending


def next_ending(history: MatcherHistory, token: int, room: int) -> tuple[int, ...] | None:
    """A valid ending after `token`, which was just pushed, with `room` tokens left in the budget.

    The previous step's ending is reused if it is still valid, which is the common case.
    """
    old, reader = history.steps[-2].ending, history.last.reader
    if old and old[0] == token:
        return old[1:]
    if reader.number and reader.number.pending_from is not None:
        return None  # An ending would settle digits that may yet be rolled back.
    search = _Search(history.matcher, history.vocabulary)
    if old is not None and len(old) < room and search.is_ending(reader, history.text, old):
        return old
    # A failed search is slow and would probably fail on the next token too, so retry only at intervals.
    if old is None and room % _SEARCH_INTERVAL:
        return None
    return search.ending(reader, history.text)


class _SearchNode(NamedTuple):
    """A node on the search path, with the continuations that have not been tried from it."""

    text: bytes
    reader: Reader
    consumed: int
    """How many tokens the matcher consumed to get here from the previous node."""
    continuations: Iterator[bytes]


class _Search:
    """A depth-first search that tries the reader's hints first, then single bytes.

    It rolls the matcher back to its starting state before returning.
    """

    def __init__(self, matcher: Matcher, vocabulary: Vocabulary) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary
        self._attempts = 0
        self._visits: Counter[bytes] = Counter()

    def is_ending(self, reader: Reader, text: bytes, tokens: tuple[int, ...]) -> bool:
        if not (node := self._step(reader, text, self._vocabulary.join(tokens) + END)):
            return False
        self._matcher.rollback(node.consumed)
        return True

    def ending(self, reader: Reader, text: bytes) -> tuple[int, ...] | None:
        path = [_SearchNode(text, reader, 0, self._continuations(reader, text))]
        try:
            whole = self._extend(path)
        finally:
            self._matcher.rollback(sum(node.consumed for node in path))
        if whole is None:
            return None
        rest = whole[len(text) :]
        tokenizations = (self._vocabulary.tokenize(rest), self._vocabulary.tokenize_greedily(rest))
        return min((tokens for tokens in tokenizations if tokens is not None), key=len, default=None)

    def _extend(self, path: list[_SearchNode]) -> bytes | None:
        while path and len(path) < _MAX_DEPTH and self._attempts < _MAX_ATTEMPTS:
            here = path[-1]
            if (piece := next(here.continuations, None)) is None:
                self._matcher.rollback(path.pop().consumed)
                self._attempts += 1
            elif node := self._step(here.reader, here.text, piece):
                path.append(node)
                if piece.endswith(END):
                    return node.text
        return None

    def _step(self, reader: Reader, text: bytes, piece: bytes) -> _SearchNode | None:
        """Advance by `piece` if the matcher and the checks allow it. Otherwise return None."""
        data = piece.removesuffix(END)
        tokens = self._vocabulary.tokenize_bytewise(data)
        if tokens is None or not self._matcher.accepts(tokens):
            return None
        self._matcher.advance(tokens)
        try:
            if data == piece or self._matcher.can_end():
                after = reader.read(text + data, len(text))
                if data != piece:
                    after.check_end(text + data)
                return _SearchNode(text + data, after, len(tokens), self._continuations(after, text + data))
        except Violation:
            self._attempts += 1
        self._matcher.rollback(len(tokens))
        return None

    def _continuations(self, reader: Reader, text: bytes) -> Iterator[bytes]:
        """The continuations to try after `text`, most promising first."""
        if self._matcher.can_end():
            yield END
        yield from reader.ending_hints(text)
        if forced := self._matcher.forced_tokens():
            yield self._vocabulary.join(forced)
            return
        mask, blocked_bytes, tokens = (
            self._matcher.mask(),
            reader.blocked_bytes(text),
            self._vocabulary.byte_tokens,
        )
        options = [
            b for b in _BYTE_ORDER if tokens[b] >= 0 and allows(mask, tokens[b]) and b not in blocked_bytes
        ]
        # Seeing the same options again suggests a loop in the grammar, so rotate them on each visit.
        visits = self._visits[bytes(options)]
        self._visits[bytes(options)] += 1
        for index in range(len(options)):
            self._attempts += len(options) > 1
            yield bytes([options[(visits + index) % len(options)]])
