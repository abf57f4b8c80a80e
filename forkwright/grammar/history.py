"""Records a generation's matcher and reader state after each token, so that it can be rolled back."""

import copy
from bisect import bisect_left, bisect_right
from operator import attrgetter
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from forkwright.grammar.engines.base import Matcher
from forkwright.grammar.healing import Healing
from forkwright.grammar.quotes import OpenQuote, Source
from forkwright.grammar.reader import Reader, Violation
from forkwright.grammar.vocabulary import Vocabulary


class MatcherState(Struct, frozen=True, gc=False):
    """The state after one token, or the initial state."""

    length: int
    """The length of the text so far, in bytes."""
    consumed: int
    """How many tokens the matcher consumed for this one. Token healing and `skip` make it differ from 1."""
    reader: Reader
    piece: bytes = b""
    """The token's bytes."""
    ending: tuple[int, ...] | None = None
    """Tokens that would finish the value within the budget, if there is a budget and they are known."""


class MatcherHistory:
    """Advances and rolls back a matcher and a reader together."""

    def __init__(
        self,
        matcher: Matcher,
        reader: Reader,
        vocabulary: Vocabulary,
        healing: Healing | None = None,
        prefill: bytes = b"",
        source: Source | None = None,
    ) -> None:
        """`prefill` is text that the matcher and the reader have consumed. It is never rolled back."""
        self.matcher = matcher
        self.vocabulary = vocabulary
        self.text = prefill
        self.source = source
        self.steps = [MatcherState(len(prefill), 0, reader)]
        self._healing = healing

    @property
    def count(self) -> int:
        return len(self.steps) - 1

    @property
    def last(self) -> MatcherState:
        return self.steps[-1]

    @property
    def healing(self) -> Healing | None:
        """The token healing that applies to the next token. Only the first token can have one."""
        return self._healing if len(self.steps) == 1 else None

    @property
    def quote(self) -> OpenQuote | None:
        return self.last.reader.open_quote(self.text) if self.source and not self.healing else None

    def push(self, token: int) -> None:
        """Advance by the token. If a check fails, raises `Violation` and leaves the state unchanged."""
        piece = added = self.vocabulary.token_bytes[token]
        tokens: tuple[int, ...] = (token,)
        if healing := self.healing:
            added = piece[len(healing.healed_bytes) :]
            tokens = self.vocabulary.tokenize_greedily(added) or ()
        self.matcher.advance(tokens)
        text = self.text + added
        try:
            reader = self.last.reader.read(text, len(self.text))
        except Violation:
            self.matcher.rollback(len(tokens))
            raise
        self.steps.append(MatcherState(len(text), len(tokens), reader, piece))
        self.text = text

    def skip(self, piece: bytes) -> None:
        """Advance by a token that would change neither the matcher nor the reader."""
        self.text += piece
        self.steps.append(MatcherState(len(self.text), 0, self.steps[-1].reader, piece))

    def set_ending(self, ending: tuple[int, ...]) -> None:
        self.steps[-1] = replace(self.last, ending=ending)

    def rollback_to(self, count: int) -> None:
        """Keep only the first `count` tokens."""
        self.matcher.rollback(sum(step.consumed for step in self.steps[count + 1 :]))
        del self.steps[count + 1 :]
        self.text = self.text[: self.last.length]

    def count_within(self, length: int) -> int:
        """How many tokens lie entirely within the first `length` bytes."""
        return max(bisect_right(self.steps, length, key=attrgetter("length")) - 1, 0)

    def count_covering(self, length: int) -> int:
        """How many tokens it takes to cover the first `length` bytes."""
        return bisect_left(self.steps, length, key=attrgetter("length"))

    def fork(self) -> Self:
        clone = copy.copy(self)
        clone.matcher, clone.steps = self.matcher.fork(), self.steps.copy()
        return clone
