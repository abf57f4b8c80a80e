"""The one path by which a token joins an output, whether it was sampled, forced or guessed."""

import copy
from dataclasses import dataclass, field
from typing import Literal, Self

from forkwright.grammar.constraint import TokenConstraint
from forkwright.grammar.vocabulary import Vocabulary
from forkwright.protocol.step import Mask, TokenSamplingParams
from forkwright.runtime.decoding.sampler import Sampler

WHOLE_WORD_BIAS = 3.0
"""A prompt that ends in "is" far more often means "is" than the start of "island", and should then behave
as it does in any other engine. So healing replaces a token only for one about 20 times as probable.
"""


@dataclass(frozen=True)
class DecodeConfig:
    """What stays fixed during one generation."""

    vocabulary: Vocabulary
    sampler: Sampler
    base: int
    """Where the first chosen token goes."""
    healed: int | None
    """The prompt's last token, taken off so that the model can choose a longer one that starts alike."""
    max_tokens: int
    endings: frozenset[int]
    fast_forward: bool
    space: int | None = None
    """The token of one space, where a turn starts with a space that is no part of its text."""


@dataclass
class DecodeState:
    config: DecodeConfig
    tokens: list[int]
    constraint: TokenConstraint | None
    finish_reason: Literal["stop", "length"] | None = None
    chose_to_end: bool = False
    rewinds: int = 0
    forced: list[int] = field(default_factory=list)
    """The positions of the tokens that the grammar dictated."""

    @property
    def output_start(self) -> int:
        """A healed token that is chosen again is only the prompt."""
        base = self.config.base
        return base + (self.tokens[base : base + 1] == [self.config.healed])

    @property
    def settled(self) -> int:
        """No rewind will reach before this position."""
        return (
            self.config.base + self.constraint.settled
            if self.constraint and not self.finish_reason
            else len(self.tokens)
        )

    @property
    def is_free(self) -> bool:
        """Whether the text may end anywhere. Where it may not, the grammar wins over stop tokens."""
        return self.constraint is None or self.constraint.is_free

    @property
    def is_cut(self) -> bool:
        return not (self.is_free or (self.constraint and self.constraint.finished))

    @property
    def healing(self) -> int | None:
        """The token that the next one must start with, if any."""
        return self.config.healed if len(self.tokens) == self.config.base else None

    @property
    def _is_spent(self) -> bool:
        return len(self.tokens) - self.output_start >= self.config.max_tokens

    def origins(self) -> list[tuple[str, int]]:
        forced = set(self.forced)
        output = enumerate(self.tokens[self.config.base :], self.config.base)
        return [("forced" if position in forced else "sampled", token) for position, token in output]

    def begin(self) -> None:
        if self.config.max_tokens:
            self._take_forced()
        else:
            self._run_out()

    def draw(self) -> TokenSamplingParams:
        draw = self.config.sampler.draw(self.tokens, self.output_start, self._mask())
        if (healed := self.healing) is not None and not self.config.vocabulary.token_bytes[healed].isspace():
            draw.bias[healed] = draw.bias.get(healed, 0.0) + WHOLE_WORD_BIAS
        return draw

    def take(self, token: int) -> None:
        """Add a drawn token, and whatever the grammar then dictates."""
        if self._add(token):
            self._take_forced()

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin.tokens, twin.forced = self.tokens.copy(), self.forced.copy()
        twin.constraint = self.constraint.fork() if self.constraint else None
        return twin

    def _mask(self) -> Mask | None:
        if self.constraint:
            return self.constraint.mask()
        return None if self.healing is None else self.config.vocabulary.extensions(self.healing)

    def _take_forced(self) -> None:
        while self.constraint and self.config.fast_forward and (forced := self.constraint.forced_tokens()):
            for token in forced:
                self.forced.append(len(self.tokens))
                if not self._add(token):
                    return

    def _add(self, token: int) -> bool:
        """Whether the output goes on from this token."""
        endings = self.config.endings if self.is_free else self.config.vocabulary.end_tokens
        if not self._passes(token):
            return False
        if token in endings and token != self.healing:
            self.finish_reason, self.chose_to_end = "stop", True
            return False
        self.tokens.append(token)
        if self.constraint and self.constraint.finished:
            self.finish_reason = "stop"
        elif self._is_spent:
            self._run_out()
        else:
            return True
        return False

    def _run_out(self) -> None:
        """The budget is spent. A value that happens to be whole is offered as it stands."""
        if self.constraint and self.constraint.can_end:
            self._passes(self.config.vocabulary.end_tokens[0])
        if self._is_spent:  # A rewind may have given some of it back.
            self.finish_reason = "length"

    def _passes(self, token: int) -> bool:
        """Show the token to the grammar, which may refuse the value that it closes, and rewind."""
        taken_back = self.constraint.advance(token) if self.constraint else 0
        if taken_back:
            del self.tokens[len(self.tokens) + 1 - taken_back :]
            self.forced = [position for position in self.forced if position < len(self.tokens)]
            self.rewinds += 1
        return not taken_back
