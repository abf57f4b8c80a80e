"""Acceptance rates of draft tokens, and the rate at which computing one breaks even."""

from dataclasses import dataclass
from typing import NamedTuple

_DECAY = 0.9
"""Of the moving average. It is fast, since output starts and stops copying its prompt within a few lines."""
_PRIOR_WEIGHT = 3.0


@dataclass
class AcceptanceRate:
    prior: float
    accepted: float = 0.0
    proposed: float = 0.0

    @property
    def probability(self) -> float:
        return (self.accepted + self.prior * _PRIOR_WEIGHT) / (self.proposed + _PRIOR_WEIGHT)

    def record(self, accepted: float) -> None:
        self.accepted = self.accepted * _DECAY + accepted
        self.proposed = self.proposed * _DECAY + 1

    def relax(self) -> None:
        """Drift back to the prior, so that a proposer that stopped paying off is tried again later."""
        self.accepted *= 0.99
        self.proposed *= 0.99


class DraftToken(NamedTuple):
    position: int
    token: int
    rate: AcceptanceRate


def record_acceptance(pending: list[DraftToken], tokens: list[int]) -> None:
    """Update the rates up to the first rejection. The draft tokens after it were never verified."""
    for position, token, rate in pending:
        if position >= len(tokens):
            break
        rate.record(tokens[position] == token)
        if tokens[position] != token:
            break
    pending.clear()


class CostModel(NamedTuple):
    """The cost of the next step, in rows: one row is one token through the model."""

    overhead: float
    """The fixed cost of a step, mostly that of reading the weights."""
    rows: int
    """The rows that the step has without draft tokens."""

    def break_even(self, draft_rows: int = 1) -> float:
        """The acceptance rate at which a draft pays off.

        An accepted draft saves this sequence's share of one step's overhead. A rejected one wastes its rows.
        """
        return draft_rows / (draft_rows + self.overhead / self.rows)
