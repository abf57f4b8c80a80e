"""What one generation holds of a grammar."""

import copy
from typing import Self

from forkwright.grammar.engines.base import Matcher
from forkwright.grammar.masks import is_empty, mask_of, tokens_of
from forkwright.grammar.vocabulary import Vocabulary
from forkwright.protocol.step import Mask


class Guide:
    def __init__(self, matcher: Matcher, vocabulary: Vocabulary, healed: int | None) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary
        self._owed = b"" if healed is None else vocabulary.token_bytes[healed]
        self.finished = False
        self.steered = False
        self.settled = 0

    @property
    def can_end(self) -> bool:
        return not self._owed and self._matcher.can_end()

    def mask(self) -> Mask:
        if not self._owed:
            return self._matcher.mask()
        candidates = tokens_of(self._vocabulary.starting_with(self._owed)).tolist()
        return mask_of([t for t in candidates if self._matcher.accepts(self._rest(t))], self._vocabulary.size)

    def advance(self, token: int) -> int:
        self.settled += 1
        if token in self._vocabulary.end_tokens:
            self.finished = True
            return 0
        self._matcher.advance(self._rest(token) if self._owed else [token])
        self._owed = b""
        self.finished = self.can_end and is_empty(self.mask() & ~self._vocabulary.end_mask)
        return 0

    def forced_tokens(self) -> list[int]:
        return [] if self._owed or self.finished else self._matcher.forced_tokens()

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin._matcher = self._matcher.fork()
        return twin

    def _rest(self, token: int) -> tuple[int, ...]:
        return self._vocabulary.spell_greedily(self._vocabulary.token_bytes[token][len(self._owed) :]) or ()
