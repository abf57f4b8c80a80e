"""The stages of a reply that need no grammar. Each looks to the reply as a grammar's guide does."""

import copy
from collections.abc import Sequence
from itertools import accumulate
from typing import Self

from forkwright.grammar.masks import mask_of
from forkwright.grammar.vocabulary import Vocabulary
from forkwright.protocol.step import Mask
from forkwright.runtime.replies.markers import ReplyMarkers


class _Simple:
    finished = False
    steered = False
    can_end = False
    is_free = False
    settled = 0

    def forced_tokens(self) -> list[int]:
        return []

    def fork(self) -> Self:
        return copy.copy(self)


class OneToken(_Simple):
    """Any one of some tokens."""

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


class Thought(_Simple):
    """Anything but the end of the turn, until the closing token. Past the bound, only that."""

    def __init__(self, markers: ReplyMarkers, bound: int) -> None:
        self._closing = OneToken(markers.thought[1:], markers.vocabulary)
        self._allowed = markers.in_thought
        self._bound = bound

    def mask(self) -> Mask:
        return self._allowed if self.settled < self._bound else self._closing.mask()

    def forced_tokens(self) -> list[int]:
        return [] if self.settled < self._bound else self._closing.forced_tokens()

    def advance(self, token: int) -> int:
        self.settled += 1
        self.finished = token in self._closing.forced_tokens()
        return 0


class FreeText(_Simple):
    """Any text, until it starts a call. That start is taken back, for a grammar to write the call whole.

    Where no call may follow, the token that began one is banned from that place instead.
    """

    is_free = True

    def __init__(self, markers: ReplyMarkers, has_tools: bool, may_call: bool) -> None:
        self._markers = markers
        self._trigger = markers.trigger if has_tools else b""
        self._may_call = may_call
        self._held: tuple[int, ...] = ()
        """The tokens that may yet turn out to have a part in the trigger."""
        self._ban = (0, markers.any_token)

    def mask(self) -> Mask:
        place, allowed = self._ban
        return allowed if place == self.settled + len(self._held) else self._markers.any_token

    def advance(self, token: int) -> int:
        tokens = (*self._held, token)
        pieces = [self._markers.spelling(token) for token in tokens]
        text = b"".join(pieces)
        start = _start_of(self._trigger, text)
        if not self._markers.calls.opening and text[:start].strip():
            # Without an opening of its own a call is known only by being the whole reply.
            self._trigger, start = b"", len(text)
        safe = sum(end <= start for end in accumulate(map(len, pieces)))
        self.settled += safe
        self._held = tokens[safe:]
        return self._take_back() if self._trigger and self._trigger in text else 0

    def _take_back(self) -> int:
        held, self._held = self._held, ()
        self.finished = self._may_call
        self._ban = self.settled, self.mask() & ~mask_of(held[:1], self._markers.vocabulary.size)
        return len(held)


def _start_of(trigger: bytes, text: bytes) -> int:
    """Where the trigger begins in the text, though the text may end before the trigger does."""
    starts = range(len(text) if trigger else 0)
    return next((at for at in starts if trigger.startswith(text[at : at + len(trigger)])), len(text))
