"""Guesses that text goes on as it did the last time that it ended this way."""

from forkwright.runtime.speculation.cost_model import AcceptanceRate, DraftToken

_PRIORS = {8: 0.75, 4: 0.55, 3: 0.4, 2: 0.25, 1: 0.12}
"""By the length of the match. Each generation soon learns its own."""


class NgramProposer:
    """One generation's. Tokens are kept as characters, so that the search is `str.rfind`."""

    def __init__(self) -> None:
        self._rates = {length: AcceptanceRate(prior) for length, prior in _PRIORS.items()}
        self._settled = ""

    def note(self, tokens: list[int], settled: int) -> None:
        self._settled += "".join(map(chr, tokens[len(self._settled) : settled]))

    def guess(self, tokens: list[int]) -> DraftToken | None:
        text = self._settled + "".join(map(chr, tokens[len(self._settled) :]))
        for length, rate in self._rates.items():
            if length < len(text) and (found := text.rfind(text[-length:], 0, -1)) >= 0:
                return DraftToken(len(tokens), tokens[found + length], rate)
        return None
