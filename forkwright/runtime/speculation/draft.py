"""Builds one generation's draft for the next step, for as long as another token is worth its cost."""

from forkwright.runtime.decoding.generation import Generation
from forkwright.runtime.speculation.cost_model import AcceptanceRate, CostModel, DraftToken, record_acceptance

MAX_DRAFT_TOKENS = 8
MAX_DRAFTING_JOBS = 36
"""Beyond this, a CPU's step is bound by arithmetic, and a GPU would wait for the host to make the drafts."""


class DraftState:
    def __init__(self, generation: Generation) -> None:
        self.generation = generation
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
        record_acceptance(self._pending, self.generation.state.tokens)
        self._costs, self._all_accepted = costs, 1.0

    def is_worthwhile(self, rate: AcceptanceRate, cost: float = 0.0) -> bool:
        """`cost` is that of proposing the token, as a share of a step's."""
        return self.is_open and self._all_accepted * rate.probability > self._costs.break_even() + cost

    def track(self, proposal: DraftToken) -> None:
        """Let a proposal that is not computed update its acceptance rate. It ends the draft."""
        self._pending.append(proposal)
        self._all_accepted = 0.0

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
