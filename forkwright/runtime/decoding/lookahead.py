"""Guessed tokens, played on a copy of the writer so that each gets the very draw it would get in its turn.

A guess is kept only if the model then draws it, so guessing changes how many steps an output takes and
nothing else.
"""

from forkwright.grammar.masks import allows
from forkwright.protocol.errors import ConstraintError
from forkwright.protocol.step import TokenSamplingParams
from forkwright.runtime.decoding.state import DecodeState


class Lookahead:
    def __init__(self, state: DecodeState) -> None:
        self.draft: list[int] = []
        self.draws = {len(state.tokens) - 1: state.draw()}
        """By the position whose logits they use. Forced tokens have none."""
        self.is_open = True
        self._known = len(state.tokens)
        self._state = state

    @property
    def tokens(self) -> list[int]:
        return self._state.tokens

    @property
    def next_draw(self) -> TokenSamplingParams:
        return self.draws[self._known + len(self.draft) - 1]

    def allows(self, token: int) -> bool:
        mask = self.next_draw.mask
        return mask is None or allows(mask, token)

    def guess(self, token: int) -> None:
        """Add a guess to the draft, or close the draft if nothing could be drawn after it."""
        self.is_open = self.allows(token)
        if self.is_open:
            try:
                self._play(token)
            except ConstraintError:
                self.is_open = False

    def _play(self, token: int) -> None:
        state = self._state = self._state if self.draft else self._state.fork()
        rewinds = state.rewinds
        state.take(token)
        self.is_open = not state.finish_reason and state.rewinds == rewinds
        if self.is_open:
            self.draws[len(state.tokens) - 1] = state.draw()
            self.draft = state.tokens[self._known :]
