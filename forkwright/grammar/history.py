"""The tokens that one generation has taken, kept so that it can go back to any of them."""

import copy
from bisect import bisect_left, bisect_right
from operator import attrgetter
from typing import NamedTuple, Self

from forkwright.grammar.engines.base import Matcher
from forkwright.grammar.healing import Healing
from forkwright.grammar.reader import Reader, Violation
from forkwright.grammar.vocabulary import Vocabulary


class MatcherState(NamedTuple):
    """The state after some number of tokens."""

    length: int
    """Of the text, in bytes."""
    fed: int
    """How many tokens the matcher took for the last one."""
    reader: Reader
    piece: bytes = b""
    """The last token's bytes."""
    ending: tuple[int, ...] | None = None
    """Tokens that would finish the value within the budget, if there is a budget and some are known."""


class MatcherHistory:
    """A matcher and a reader that move together."""

    def __init__(
        self, matcher: Matcher, reader: Reader, vocabulary: Vocabulary, healing: Healing | None = None
    ) -> None:
        self.matcher = matcher
        self.vocabulary = vocabulary
        self.text = b""
        self.steps = [MatcherState(0, 0, reader)]
        self._healing = healing

    @property
    def count(self) -> int:
        return len(self.steps) - 1

    @property
    def last(self) -> MatcherState:
        return self.steps[-1]

    @property
    def healing(self) -> Healing | None:
        """What the next token owes the prompt, if anything."""
        return self._healing if len(self.steps) == 1 else None

    def push(self, token: int) -> None:
        """Takes the token, or stays where it was and raises `Violation`."""
        piece = added = self.vocabulary.token_bytes[token]
        tokens: tuple[int, ...] = (token,)
        if healing := self.healing:
            added = piece[len(healing.owed) :]
            tokens = self.vocabulary.spell_greedily(added) or ()
        self.matcher.advance(tokens)
        text = self.text + added
        try:
            reader = self.last.reader.read(text, len(self.text))
        except Violation:
            self.matcher.roll_back(len(tokens))
            raise
        self.steps.append(MatcherState(len(text), len(tokens), reader, piece))
        self.text = text

    def note_ending(self, ending: tuple[int, ...]) -> None:
        self.steps[-1] = self.last._replace(ending=ending)

    def return_to(self, count: int) -> None:
        self.matcher.roll_back(sum(step.fed for step in self.steps[count + 1 :]))
        del self.steps[count + 1 :]
        self.text = self.text[: self.last.length]

    def count_within(self, length: int) -> int:
        """How many tokens lie wholly in that many bytes."""
        return bisect_right(self.steps, length, key=attrgetter("length")) - 1

    def count_covering(self, length: int) -> int:
        return bisect_left(self.steps, length, key=attrgetter("length"))

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin.matcher, twin.steps = self.matcher.fork(), self.steps.copy()
        return twin
