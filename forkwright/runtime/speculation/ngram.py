"""Prompt lookup: proposes the token that followed the latest earlier occurrence of the last n tokens."""

from weakref import WeakKeyDictionary

from forkwright.runtime.decoding.lookahead import Lookahead
from forkwright.runtime.engine.step import Step
from forkwright.runtime.speculation.cost_model import AcceptanceRate, DraftToken
from forkwright.runtime.speculation.draft import DraftState

_PRIORS = {8: 0.75, 4: 0.55, 3: 0.4, 2: 0.25, 1: 0.12}
"""Initial acceptance rates, by n-gram length. Each generation then measures its own."""

_QUOTE_PRIOR = 0.75
_SURE_RATE = 0.7
"""Below this, a model or a head most likely guesses better."""


class _Lookup:
    """For one generation. Tokens are stored as characters, so that `str.rfind` does the search."""

    def __init__(self) -> None:
        self._rates = {length: AcceptanceRate(prior) for length, prior in _PRIORS.items()}
        self._quote_rate = AcceptanceRate(_QUOTE_PRIOR)
        self._settled = ""

    def extend(self, tokens: list[int], settled: int) -> None:
        self._settled += "".join(map(chr, tokens[len(self._settled) : settled]))

    def propose(self, lookahead: Lookahead) -> DraftToken | None:
        """A quote's source need not be in the prompt, and is a surer draft than an n-gram of one token."""
        tokens = lookahead.tokens
        if (token := lookahead.copied_token) is not None:
            return DraftToken(len(tokens), token, self._quote_rate)
        text = self._settled + "".join(map(chr, tokens[len(self._settled) :]))
        for length, rate in self._rates.items():
            if length < len(text) and (found := text.rfind(text[-length:], 0, -1)) >= 0:
                return DraftToken(len(tokens), tokens[found + length], rate)
        return None


class NgramProposer:
    def __init__(self, is_alone: bool) -> None:
        """Unless it `is_alone`, it leaves all but its surest guesses to the next proposer."""
        self._is_alone = is_alone
        self._lookups: WeakKeyDictionary[DraftState, _Lookup] = WeakKeyDictionary()

    def observe(self, step: Step, drafts: list[DraftState]) -> None:
        """It needs only the tokens."""

    def extend(self, drafts: list[DraftState]) -> None:
        for draft in drafts:
            lookup = self._lookups[draft] = self._lookups.get(draft) or _Lookup()
            lookup.extend(draft.generation.state.tokens, draft.generation.state.settled)
            self._extend(draft, lookup)

    def close(self) -> None:
        self._lookups.clear()

    def _extend(self, draft: DraftState, lookup: _Lookup) -> None:
        lookahead = draft.generation.lookahead
        while draft.is_open and (proposal := lookup.propose(lookahead)):
            if not self._is_alone and proposal.rate.probability < _SURE_RATE:
                proposal.rate.relax()
                return
            # This comes before `allows`, which builds a mask that could otherwise wait for the forward pass.
            if not draft.is_worthwhile(proposal.rate):
                if self._is_alone:
                    draft.track(proposal)
                return
            if not lookahead.allows(proposal.token):
                return
            draft.add(proposal)
