"""One generation's guesses, and whether the next is worth making."""

from forkwright.runtime.decoding.generation import Generation
from forkwright.runtime.speculation.cost_model import AcceptanceRate, CostModel, DraftToken, record_acceptance
from forkwright.runtime.speculation.ngram import NgramProposer

MOST_GUESSES = 8
_MODEL_PRIOR = 0.7


class Draft:
    def __init__(self, generation: Generation) -> None:
        self.generation = generation
        self.model_rate = AcceptanceRate(_MODEL_PRIOR)
        self._lookup = NgramProposer()
        self._guesses: list[DraftToken] = []
        self._market = CostModel(0, 1)
        self._chance = 1.0
        """That every guess so far is right."""

    @property
    def is_open(self) -> bool:
        return self._chance > 0 and len(self._guesses) < MOST_GUESSES and self.generation.lookahead.is_open

    def begin(self, market: CostModel) -> None:
        state = self.generation.state
        record_acceptance(self._guesses, state.tokens)
        self._lookup.note(state.tokens, state.settled)
        self.model_rate.fade()
        self._market, self._chance = market, 1.0

    def is_worth(self, rate: AcceptanceRate, price: float = 0.0) -> bool:
        """`price` is what making the guess costs, as a share of a step."""
        return self.is_open and self._chance * rate.chance > self._market.break_even() + price

    def look_up(self, may_watch: bool) -> None:
        """A guess that is not worth a row is still worth watching, to learn for nothing when it would be."""
        lookahead = self.generation.lookahead
        while (
            self.is_open and (guess := self._lookup.guess(lookahead.tokens)) and lookahead.allows(guess.token)
        ):
            if not self.is_worth(guess.rate):
                self._guesses += [guess] if may_watch else []
                return
            self.add(guess)

    def add(self, guess: DraftToken) -> None:
        lookahead, sequence = self.generation.lookahead, self.generation.sequence
        self._guesses.append(guess)
        self._chance *= guess.rate.chance
        lookahead.guess(guess.token)
        # Text that the grammar dictates after a guess is at stake with it.
        if self._chance > self._market.break_even(len(lookahead.draft) - len(sequence.draft)):
            sequence.draft = lookahead.draft
        else:
            self._chance = 0.0
