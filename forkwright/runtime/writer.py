"""The one path by which a token joins an output, whether it was sampled, forced or guessed."""

import copy
from dataclasses import dataclass, field
from typing import Literal, Self

from forkwright.grammar.vocabulary import Vocabulary
from forkwright.protocol.step import Draw, Mask
from forkwright.runtime.replies.guide import ReplyGuide
from forkwright.runtime.replies.stages import Stage
from forkwright.runtime.sampler import Sampler

WHOLE_WORD_BIAS = 3.0
"""A prompt that ends in "is" far more often means "is" than the start of "island", and should then behave
as it does in any other engine. So healing replaces a token only for one about 20 times as probable.
"""


@dataclass(frozen=True)
class Rules:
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
class Writer:
    rules: Rules
    tokens: list[int]
    guide: Stage | None
    finish_reason: Literal["stop", "length"] | None = None
    chose_to_end: bool = False
    rewinds: int = 0
    forced: list[int] = field(default_factory=list)
    """The positions of the tokens that the grammar dictated."""

    @property
    def output_start(self) -> int:
        """A healed token that is chosen again is only the prompt."""
        base = self.rules.base
        return base + (self.tokens[base : base + 1] == [self.rules.healed])

    @property
    def settled(self) -> int:
        """No rewind will reach before this position."""
        return (
            self.rules.base + self.guide.settled
            if self.guide and not self.finish_reason
            else len(self.tokens)
        )

    @property
    def is_free(self) -> bool:
        """Whether the text may end anywhere. Where it may not, the grammar wins over stop tokens."""
        return self.guide is None or (isinstance(self.guide, ReplyGuide) and self.guide.is_free)

    @property
    def is_cut(self) -> bool:
        return not (self.is_free or (self.guide and self.guide.finished))

    @property
    def healing(self) -> int | None:
        """The token that the next one must start with, if any."""
        return self.rules.healed if len(self.tokens) == self.rules.base else None

    @property
    def _is_spent(self) -> bool:
        return len(self.tokens) - self.output_start >= self.rules.max_tokens

    def origins(self) -> list[tuple[str, int]]:
        forced = set(self.forced)
        output = enumerate(self.tokens[self.rules.base :], self.rules.base)
        return [("forced" if position in forced else "sampled", token) for position, token in output]

    def begin(self) -> None:
        if self.rules.max_tokens:
            self._take_forced()
        else:
            self._run_out()

    def draw(self) -> Draw:
        draw = self.rules.sampler.draw(self.tokens, self.output_start, self._mask())
        if (healed := self.healing) is not None and not self.rules.vocabulary.token_bytes[healed].isspace():
            draw.bias[healed] = draw.bias.get(healed, 0.0) + WHOLE_WORD_BIAS
        return draw

    def take(self, token: int) -> None:
        """Add a drawn token, and whatever the grammar then dictates."""
        if self._add(token):
            self._take_forced()

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin.tokens, twin.forced = self.tokens.copy(), self.forced.copy()
        twin.guide = self.guide.fork() if self.guide else None
        return twin

    def _mask(self) -> Mask | None:
        if self.guide:
            return self.guide.mask()
        return None if self.healing is None else self.rules.vocabulary.extensions(self.healing)

    def _take_forced(self) -> None:
        while self.guide and self.rules.fast_forward and (forced := self.guide.forced_tokens()):
            for token in forced:
                self.forced.append(len(self.tokens))
                if not self._add(token):
                    return

    def _add(self, token: int) -> bool:
        """Whether the output goes on from this token."""
        endings = self.rules.endings if self.is_free else self.rules.vocabulary.end_tokens
        if not self._passes(token):
            return False
        if token in endings and token != self.healing:
            self.finish_reason, self.chose_to_end = "stop", True
            return False
        self.tokens.append(token)
        if self.guide and self.guide.finished:
            self.finish_reason = "stop"
        elif self._is_spent:
            self._run_out()
        else:
            return True
        return False

    def _run_out(self) -> None:
        """The budget is spent. A value that happens to be whole is offered as it stands."""
        if self.guide and self.guide.can_end:
            self._passes(self.rules.vocabulary.end_tokens[0])
        if self._is_spent:  # A rewind may have given some of it back.
            self.finish_reason = "length"

    def _passes(self, token: int) -> bool:
        """Show the token to the grammar, which may refuse the value that it closes, and rewind."""
        taken_back = self.guide.advance(token) if self.guide else 0
        if taken_back:
            del self.tokens[len(self.tokens) + 1 - taken_back :]
            self.forced = [position for position in self.forced if position < len(self.tokens)]
            self.rewinds += 1
        return not taken_back
