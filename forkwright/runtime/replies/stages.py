"""The stages of a reply that need no grammar. Each implements `TokenConstraint`."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import Enum, auto
from itertools import accumulate
from typing import NamedTuple, Self

import regex

from forkwright.grammar.masks import mask_of
from forkwright.grammar.reader import ValueRead
from forkwright.grammar.vocabulary import Vocabulary
from forkwright.protocol.step import Mask


class ReplyPart(Enum):
    REASONING_OPENING = auto()
    REASONING = auto()
    REASONING_CLOSING = auto()
    NEWLINE = auto()
    PREAMBLE_OPENING = auto()
    PREAMBLE = auto()
    """Text for the user that leads to a call, in a format that sets it apart from an answer."""
    PREAMBLE_CLOSING = auto()
    CALL_OPENING = auto()
    CALLS = auto()
    CALL_CLOSING = auto()
    ANSWER_OPENING = auto()
    ANSWER = auto()
    ANSWER_CLOSING = auto()
    END = auto()


class Trigger(NamedTuple):
    """A token, or text, that ends free text and starts `part`. With no part, it is forbidden."""

    part: ReplyPart | None
    token: int | None
    pattern: "regex.Pattern[bytes] | None"
    only_first: bool
    """Whether it counts only before any other text."""


class _BaseStage(ABC):
    finished = False
    steered = False
    can_end = False
    is_free = False
    settled = 0

    def fast_forward(self, limit: int) -> list[int]:
        tokens = self._forced_tokens()[:limit]
        for token in tokens:
            self.advance(token)
        return tokens

    @abstractmethod
    def advance(self, token: int) -> int: ...

    def copied_token(self) -> int | None:
        return None

    def values(self) -> list[ValueRead]:
        return []

    def fork(self) -> Self:
        return copy.copy(self)

    @abstractmethod
    def _forced_tokens(self) -> list[int]: ...


class OneToken(_BaseStage):
    """A stage of exactly one token, chosen from `tokens`."""

    def __init__(self, tokens: Sequence[int], vocabulary: Vocabulary) -> None:
        self.can_end = vocabulary.end_tokens[0] in tokens
        self._tokens = tokens
        self._size = vocabulary.size

    def mask(self) -> Mask:
        return mask_of(self._tokens, self._size)

    def _forced_tokens(self) -> list[int]:
        return list(self._tokens) if len(self._tokens) == 1 else []

    def advance(self, token: int) -> int:
        self.finished = True
        return 0


class Marker(_BaseStage):
    """A stage of fixed tokens."""

    def __init__(self, tokens: Sequence[int], vocabulary: Vocabulary) -> None:
        self._tokens = tokens
        self._size = vocabulary.size

    def mask(self) -> Mask:
        return mask_of([self._tokens[self.settled]], self._size)

    def _forced_tokens(self) -> list[int]:
        return list(self._tokens[self.settled :])

    def advance(self, token: int) -> int:
        self.settled += 1
        self.finished = self.settled == len(self._tokens)
        return 0


class FreeText(_BaseStage):
    """Allows any text until a trigger, then rolls the trigger back for the next stage to write.

    A forbidden trigger is rolled back too, and its first token is banned at that position.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        allowed: Mask,
        triggers: Sequence[Trigger],
        is_free: bool,
        budget: int | None = None,
    ) -> None:
        """After `budget` tokens it ends as if by its first trigger."""
        self.is_free = is_free
        self.next_part = triggers[0].part if triggers else None
        self._vocabulary = vocabulary
        self._allowed = allowed
        self._triggers = triggers
        self._budget = budget
        self._pending: tuple[int, ...] = ()
        """The last tokens, which are not settled because they may be the start of a trigger."""
        self._leftover: tuple[int, ...] = ()
        """Tokens to force: the text that came before the trigger in the trigger's first token."""
        self._ban = (0, allowed)

    def mask(self) -> Mask:
        if self._leftover:
            return mask_of(self._leftover[:1], self._vocabulary.size)
        position, allowed = self._ban
        return allowed if position == self.settled + len(self._pending) else self._allowed

    def _forced_tokens(self) -> list[int]:
        return list(self._leftover)

    def advance(self, token: int) -> int:
        if self._leftover:
            self._leftover, self.settled = self._leftover[1:], self.settled + 1
            self.finished = not self._leftover
            return 0
        tokens = (*self._pending, token)
        text = self._vocabulary.join(tokens)
        start, trigger = self._first_trigger(text, token)
        ends = list(accumulate(len(self._vocabulary.token_bytes[token]) for token in tokens))
        safe = min(sum(end <= start for end in ends), len(tokens) - bool(trigger))
        self.settled, self._pending = self.settled + safe, tokens[safe:]
        if trigger:
            return self._rollback(trigger, text[ends[safe - 1] if safe else 0 : start])
        if text[:start].strip():
            self._triggers = [trigger for trigger in self._triggers if not trigger.only_first]
        self.finished = self._budget is not None and self.settled + len(self._pending) >= self._budget
        return 0

    def _first_trigger(self, text: bytes, token: int) -> tuple[int, Trigger | None]:
        """A trigger that `token` completes, with its offset. Else where one may have begun, or the length."""
        begun = len(text)
        for trigger in self._triggers:
            found = trigger.pattern.search(text, partial=True) if trigger.pattern else None
            if token == trigger.token:
                start, is_whole = len(text) - len(self._vocabulary.token_bytes[token]), True
            elif found:
                start, is_whole = found.start(), not found.partial
            else:
                continue
            if trigger.only_first and text[:start].strip():
                continue
            if is_whole:
                return start, trigger
            begun = min(begun, start)
        return begun, None

    def _rollback(self, trigger: Trigger, before: bytes) -> int:
        pending, self._pending = self._pending, ()
        if trigger.part:
            self.next_part = trigger.part
            self._leftover = self._vocabulary.tokenize(before) or () if before.strip() else ()
            self.finished = not self._leftover
        else:
            self._ban = self.settled, self.mask() & ~mask_of(pending[:1], self._vocabulary.size)
        return len(pending)
