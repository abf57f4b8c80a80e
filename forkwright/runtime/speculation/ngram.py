"""Prompt lookup: proposes the token that followed the latest earlier occurrence of the last n tokens."""

from forkwright.runtime.speculation.cost_model import AcceptanceRate, DraftToken

_PRIORS = {8: 0.75, 4: 0.55, 3: 0.4, 2: 0.25, 1: 0.12}
"""Initial acceptance rates, by n-gram length. Each generation then measures its own."""


class NgramProposer:
    """For one generation. Tokens are stored as characters, so that `str.rfind` does the search."""

    def __init__(self) -> None:
        self._rates = {length: AcceptanceRate(prior) for length, prior in _PRIORS.items()}
        self._settled = ""

    def extend(self, tokens: list[int], settled: int) -> None:
        self._settled += "".join(map(chr, tokens[len(self._settled) : settled]))

    def propose(self, tokens: list[int]) -> DraftToken | None:
        text = self._settled + "".join(map(chr, tokens[len(self._settled) :]))
        for length, rate in self._rates.items():
            if length < len(text) and (found := text.rfind(text[-length:], 0, -1)) >= 0:
                return DraftToken(len(tokens), tokens[found + length], rate)
        return None
