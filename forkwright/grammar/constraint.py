"""The interface between decoding and whatever restricts its tokens: a grammar, or the stages of a reply."""

from typing import Protocol, Self

from forkwright.grammar.reader import ValueRead
from forkwright.protocol.step import Mask


class TokenConstraint(Protocol):
    """Restricts the tokens of one generation. It is deterministic, and not thread-safe."""

    @property
    def finished(self) -> bool:
        """Whether the output is complete and valid, and takes no more tokens."""

    @property
    def steered(self) -> bool:
        """Whether tokens were forced in order to close the value within the token budget."""

    @property
    def settled(self) -> int:
        """How many leading tokens can no longer be rolled back."""

    @property
    def can_end(self) -> bool:
        """Whether the output would be valid if it ended here."""

    @property
    def is_free(self) -> bool:
        """Whether this is unconstrained text, which a stop token or the token budget may end anywhere."""

    def mask(self) -> Mask:
        """The tokens that may come next. There is always at least one."""

    def fast_forward(self, limit: int) -> list[int]:
        """Take and return up to `limit` tokens that must come next. A further call may find more."""

    def copied_token(self) -> int | None:
        """Inside a quote, the token with which its source goes on. It makes a good draft."""

    def values(self) -> list[ValueRead]:
        """The JSON values so far, with their offsets in the generated text."""

    def advance(self, token: int) -> int:
        """Take an allowed token. Returns how many tokens, this one included, were rolled back instead."""

    def fork(self) -> Self:
        """An independent copy, for draft tokens and beams."""
