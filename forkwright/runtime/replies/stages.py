"""The stages of a reply that need no grammar. Each implements `TokenConstraint`."""

import copy
from collections.abc import Sequence
from itertools import accumulate
from typing import Self

from forkwright.grammar.masks import mask_of
from forkwright.grammar.vocabulary import Vocabulary
from forkwright.protocol.step import Mask
from forkwright.runtime.replies.markers import ReplyMarkers


class _BaseStage:
    finished = False
    steered = False
    can_end = False
    is_free = False
    settled = 0

    def forced_tokens(self) -> list[int]:
        return []

    def fork(self) -> Self:
        return copy.copy(self)


class OneToken(_BaseStage):
    """A stage of exactly one token, chosen from `tokens`."""

    def __init__(self, tokens: Sequence[int], vocabulary: Vocabulary) -> None:
        self.can_end = vocabulary.end_tokens[0] in tokens
        self._tokens = tokens
        self._size = vocabulary.size

    def mask(self) -> Mask:
        return mask_of(self._tokens, self._size)

    def forced_tokens(self) -> list[int]:
        return list(self._tokens) if len(self._tokens) == 1 else []

    def advance(self, token: int) -> int:
        self.finished = True
        return 0


class ReasoningStage(_BaseStage):
    """Allows any token but an end token, until the closing tag. Once the budget is spent, forces that tag."""

    def __init__(self, markers: ReplyMarkers, budget: int) -> None:
        self._closing = OneToken(markers.reasoning_tags[1:], markers.vocabulary)
        self._allowed = markers.reasoning_mask
        self._budget = budget

    def mask(self) -> Mask:
        return self._allowed if self.settled < self._budget else self._closing.mask()

    def forced_tokens(self) -> list[int]:
        return [] if self.settled < self._budget else self._closing.forced_tokens()

    def advance(self, token: int) -> int:
        self.settled += 1
        self.finished = token in self._closing.forced_tokens()
        return 0


class FreeText(_BaseStage):
    """Allows any text until a tool call starts, then rolls that start back for the call grammar to write.

    If no call is allowed, it rolls back too, and bans the call's first token at that position.
    """

    is_free = True

    def __init__(self, markers: ReplyMarkers, has_tools: bool, may_call: bool) -> None:
        self._markers = markers
        self._trigger = markers.trigger if has_tools else b""
        self._may_call = may_call
        self._pending: tuple[int, ...] = ()
        """The last tokens, which are not settled because they may be the start of the trigger."""
        self._ban = (0, markers.any_token)

    def mask(self) -> Mask:
        position, allowed = self._ban
        return allowed if position == self.settled + len(self._pending) else self._markers.any_token

    def advance(self, token: int) -> int:
        tokens = (*self._pending, token)
        pieces = [self._markers.bytes_of(token) for token in tokens]
        text = b"".join(pieces)
        start = _start_of(self._trigger, text)
        if not self._markers.calls.opening and text[:start].strip():
            # In a format with no opening marker, a call is recognized only at the start of the reply.
            self._trigger, start = b"", len(text)
        safe = sum(end <= start for end in accumulate(map(len, pieces)))
        self.settled += safe
        self._pending = tokens[safe:]
        return self._rollback() if self._trigger and self._trigger in text else 0

    def _rollback(self) -> int:
        pending, self._pending = self._pending, ()
        self.finished = self._may_call
        self._ban = self.settled, self.mask() & ~mask_of(pending[:1], self._markers.vocabulary.size)
        return len(pending)


def _start_of(trigger: bytes, text: bytes) -> int:
    """The offset of the trigger, or of a prefix of it that ends the text. `len(text)` if there is neither."""
    starts = range(len(text) if trigger else 0)
    return next((at for at in starts if trigger.startswith(text[at : at + len(trigger)])), len(text))
