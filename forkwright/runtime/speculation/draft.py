"""Builds one generation's draft for the next step, for as long as another token is worth its cost."""

from forkwright.runtime.decoding.generation import Generation
from forkwright.runtime.speculation.cost_model import AcceptanceRate, CostModel, DraftToken, record_acceptance
from forkwright.runtime.speculation.ngram import NgramProposer

MAX_DRAFT_TOKENS = 8
_MODEL_PRIOR = 0.7
_QUOTE_PRIOR = 0.75


class DraftState:
    def __init__(self, generation: Generation) -> None:
        self.generation = generation
        self.model_rate = AcceptanceRate(_MODEL_PRIOR)
        self._ngrams = NgramProposer()
        self._quote_rate = AcceptanceRate(_QUOTE_PRIOR)
        self._pending: list[DraftToken] = []
        self._costs = CostModel(0, 1)
        self._all_accepted = 1.0
        """The probability that every draft token so far will be accepted."""

    @property
    def is_open(self) -> bool:
        return (
            self._all_accepted > 0
            and len(self._pending) < MAX_DRAFT_TOKENS
            and self.generation.lookahead.is_open
        )

    def begin(self, costs: CostModel) -> None:
        state = self.generation.state
        record_acceptance(self._pending, state.tokens)
        self._ngrams.extend(state.tokens, state.settled)
        self.model_rate.relax()
        self._costs, self._all_accepted = costs, 1.0

    def is_worthwhile(self, rate: AcceptanceRate, cost: float = 0.0) -> bool:
        """`cost` is that of proposing the token, as a share of a step's."""
        return self.is_open and self._all_accepted * rate.probability > self._costs.break_even() + cost

    def add_ngram_tokens(self, track_unused: bool) -> None:
        """With `track_unused`, a proposal too unlikely to compute still updates the acceptance rate."""
        lookahead = self.generation.lookahead
        while self.is_open and (proposal := self._propose_copy()) and lookahead.allows(proposal.token):
            if not self.is_worthwhile(proposal.rate):
                self._pending += [proposal] if track_unused else []
                return
            self.add(proposal)

    def _propose_copy(self) -> DraftToken | None:
        """A quote's source need not be in the prompt, and is a surer draft than an n-gram of one token."""
        lookahead = self.generation.lookahead
        if (token := lookahead.copied_token) is not None:
            return DraftToken(len(lookahead.tokens), token, self._quote_rate)
        return self._ngrams.propose(lookahead.tokens)

    def add(self, proposal: DraftToken) -> None:
        lookahead, sequence = self.generation.lookahead, self.generation.sequence
        self._pending.append(proposal)
        self._all_accepted *= proposal.rate.probability
        lookahead.add_draft_token(proposal.token)
        # Tokens that the grammar forces after a draft token are wasted too if it is rejected.
        if self._all_accepted > self._costs.break_even(len(lookahead.draft) - len(sequence.draft)):
            sequence.draft = lookahead.draft
        else:
            self._all_accepted = 0.0
