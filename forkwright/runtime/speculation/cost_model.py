"""How likely guesses are, and when that is enough."""

from dataclasses import dataclass
from typing import NamedTuple

_MEMORY = 0.9
"""What is left of an outcome's weight after the next. Text moves in and out of copying within a few lines."""
_PRIOR_WEIGHT = 3.0


@dataclass
class AcceptanceRate:
    prior: float
    hits: float = 0.0
    tries: float = 0.0

    @property
    def chance(self) -> float:
        return (self.hits + self.prior * _PRIOR_WEIGHT) / (self.tries + _PRIOR_WEIGHT)

    def record(self, is_hit: bool) -> None:
        self.hits = self.hits * _MEMORY + is_hit
        self.tries = self.tries * _MEMORY + 1

    def fade(self) -> None:
        """Back towards the prior, so that a source that was given up is tried again some day."""
        self.hits *= 0.99
        self.tries *= 0.99


class DraftToken(NamedTuple):
    position: int
    token: int
    rate: AcceptanceRate


def record_acceptance(guesses: list[DraftToken], tokens: list[int]) -> None:
    """Record how guesses fared, up to the first miss: the rest were about a text that never came."""
    for position, token, rate in guesses:
        if position >= len(tokens):
            break
        rate.record(tokens[position] == token)
        if tokens[position] != token:
            break
    guesses.clear()


class CostModel(NamedTuple):
    """The next step, priced in rows."""

    overhead: float
    """What a step costs before its first row."""
    rows: int
    """Those that it will have without guesses."""

    def break_even(self, guessed_rows: int = 1) -> float:
        """A hit saves this sequence's share of one step's overhead; a miss wastes the guessed rows."""
        return guessed_rows / (guessed_rows + self.overhead / self.rows)
