"""Prepares the verification of draft tokens, by advancing a copy of the decode state through them.

Each drafted position gets the same mask, penalties and random key as it would without a draft, and a draft
token is accepted only if the model samples it. So speculative decoding never changes an output.
"""

from forkwright.grammar.masks import allows
from forkwright.protocol.errors import ConstraintError
from forkwright.protocol.step import TokenSamplingParams
from forkwright.runtime.decoding.state import DecodeState


class Lookahead:
    def __init__(self, state: DecodeState) -> None:
        self.draft: list[int] = []
        self._params: dict[int, TokenSamplingParams] = {}
        self.is_open = True
        self._known = len(state.tokens)
        self._state = state

    @property
    def tokens(self) -> list[int]:
        return self._state.tokens

    @property
    def next_sampling_params(self) -> TokenSamplingParams:
        return self.sampling_params(self._known + len(self.draft) - 1)

    @property
    def copied_token(self) -> int | None:
        return self._state.constraint.copied_token() if self._state.constraint else None

    def samples_at(self, position: int) -> bool:
        """Whether the logits of this position decide a token. Those before a forced token do not."""
        return position == self._known - 1 or position in self._params

    def sampling_params(self, position: int) -> TokenSamplingParams:
        """The first are made only when asked for, so that their mask can be built while the device works."""
        if position not in self._params:
            self._params[position] = self._state.sampling_params()
        return self._params[position]

    def allows(self, token: int) -> bool:
        mask = self.next_sampling_params.mask
        return mask is None or allows(mask, token)

    def add_draft_token(self, token: int) -> None:
        """Extend the draft, or close it if the token is masked or nothing could be sampled after it."""
        self.is_open = self.allows(token)
        if self.is_open:
            try:
                self._advance(token)
            except ConstraintError:
                self.is_open = False

    def _advance(self, token: int) -> None:
        state = self._state = self._state if self.draft else self._state.fork()
        rollbacks = state.rollbacks
        state.take(token)
        self.is_open = not state.finish_reason and state.rollbacks == rollbacks
        if self.is_open:
            self._params[len(state.tokens) - 1] = state.sampling_params()
            self.draft = state.tokens[self._known :]
