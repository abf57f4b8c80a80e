"""The one path by which a token joins an output, whether it was sampled, forced or drafted."""

import copy
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Literal, Self

from forkwright.grammar.constraint import TokenConstraint
from forkwright.grammar.vocabulary import Vocabulary
from forkwright.protocol.step import TokenSamplingParams
from forkwright.runtime.decoding.sampler import Sampler

WHOLE_WORD_BIAS = 3.0
"""A logit bias for the healed token itself.

A prompt that ends in "is" far more often means "is" than the start of "island", and should then behave as
in any other engine. So token healing picks a longer token only if it is about 20 times as probable.
"""


@dataclass(frozen=True, slots=True)
class DecodeConfig:
    """What stays fixed during one generation."""

    vocabulary: Vocabulary
    sampler: Sampler
    base: int
    """The position of the first sampled token."""
    healed: int | None
    """For token healing: the prompt's last token, removed so that a longer token may replace it."""
    max_tokens: int
    endings: frozenset[int]
    """The tokens that end unconstrained text."""
    fast_forward: bool
    space: int | None = None
    """The space token, if the tokenizer starts a turn with a space that is not part of the turn's text."""


@dataclass(slots=True)
class DecodeState:
    """The tokens of one generation, prompt included, and whether it has finished."""

    config: DecodeConfig
    tokens: list[int]
    constraint: TokenConstraint | None
    finish_reason: Literal["stop", "length"] | None = None
    sampled_end_token: bool = False
    is_stopped: bool = False
    """Whether `stop` has ended the output. Any tokens after that point are no part of it."""
    rollbacks: int = 0
    forced: list[int] = field(default_factory=list)
    """The positions of the tokens that the grammar forced."""
    output_start: int = field(init=False)
    """The position of the first output token. A healed token that is sampled again is prompt."""

    def __post_init__(self) -> None:
        self.output_start = self.config.base

    @property
    def settled(self) -> int:
        """Tokens before this position can no longer be rolled back."""
        return (
            self.config.base + self.constraint.settled
            if self.constraint and not self.finish_reason
            else len(self.tokens)
        )

    @property
    def is_free(self) -> bool:
        """Whether the text may end anywhere. Otherwise only the grammar ends it, not stop tokens."""
        return self.constraint is None or self.constraint.is_free

    @property
    def is_cut(self) -> bool:
        """Whether a constrained value would be incomplete if it ended here."""
        return not (self.is_free or self.is_stopped or (self.constraint and self.constraint.finished))

    @property
    def healing(self) -> int | None:
        """The token that the next one must start with, if any."""
        return self.config.healed if len(self.tokens) == self.config.base else None

    @property
    def tokens_left(self) -> int:
        return self.config.max_tokens - len(self.tokens) + self.output_start

    def token_origins(self) -> list[tuple[str, int]]:
        forced = set(self.forced)
        output = enumerate(self.tokens[self.config.base :], self.config.base)
        return [("forced" if position in forced else "sampled", token) for position, token in output]

    def begin(self) -> None:
        if self.config.max_tokens:
            self._take_forced()
        else:
            self._end_at_max_tokens()

    def sampling_params(self) -> TokenSamplingParams:
        config, mask = self.config, self.constraint.mask() if self.constraint else None
        if (healed := self.healing) is None:
            return config.sampler.params(self.tokens, self.output_start, mask)
        mask = mask if self.constraint else config.vocabulary.extensions(healed)
        boosts = {} if config.vocabulary.token_bytes[healed].isspace() else {healed: WHOLE_WORD_BIAS}
        return config.sampler.params(self.tokens, self.output_start, mask, boosts)

    def take(self, token: int) -> None:
        """Add a sampled token, and then any tokens that the grammar forces."""
        endings = self._endings
        if self._advance_constraint(token) and self._append(token, endings) and not self._end_if_due():
            self._take_forced()

    def stop(self) -> None:
        """End the output for what its text shows, such as a stop string."""
        self.finish_reason, self.is_stopped = "stop", True

    def fork(self) -> Self:
        clone = copy.copy(self)
        clone.tokens, clone.forced = self.tokens.copy(), self.forced.copy()
        clone.constraint = self.constraint.fork() if self.constraint else None
        return clone

    def fork_with_stream(self, random_stream: bytes) -> Self:
        clone = self.fork()
        clone.config = replace(self.config, sampler=self.config.sampler.with_stream(random_stream))
        return clone

    @property
    def _endings(self) -> Collection[int]:
        return self.config.endings if self.is_free else self.config.vocabulary.end_tokens

    def _take_forced(self) -> None:
        while self.constraint and self.config.fast_forward:
            endings, forced = self._endings, self.constraint.fast_forward(self.tokens_left)
            for token in forced:
                self.forced.append(len(self.tokens))
                if not self._append(token, endings):
                    return
            if not forced or self._end_if_due():
                return

    def _append(self, token: int, endings: Collection[int]) -> bool:
        """Add a token that the constraint has taken. Returns False if it ends the output instead."""
        if token in endings and token != self.healing:
            self.finish_reason, self.sampled_end_token = "stop", True
            return False
        if token == self.config.healed and len(self.tokens) == self.config.base:
            self.output_start += 1
        self.tokens.append(token)
        return True

    def _end_if_due(self) -> bool:
        if self.constraint and self.constraint.finished:
            self.finish_reason = "stop"
        elif self.tokens_left <= 0:
            self._end_at_max_tokens()
        else:
            return False
        return True

    def _end_at_max_tokens(self) -> None:
        """A value that is already valid where `max_tokens` falls counts as complete."""
        if self.constraint and self.constraint.can_end:
            self._advance_constraint(self.config.vocabulary.end_tokens[0])
        if self.tokens_left <= 0:  # A rollback may have made room again.
            self.finish_reason = "length"

    def _advance_constraint(self, token: int) -> bool:
        """Returns False if the token closed a value that fails a check, and tokens were rolled back."""
        rolled_back = self.constraint.advance(token) if self.constraint else 0
        if rolled_back:
            del self.tokens[len(self.tokens) + 1 - rolled_back :]
            self.forced = [position for position in self.forced if position < len(self.tokens)]
            self.output_start = min(self.output_start, len(self.tokens))
            self.rollbacks += 1
        return not rolled_back
