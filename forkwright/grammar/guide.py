"""Enforces a grammar on one generation: masks, fast-forward, rollback and closing within a token budget."""

import copy
from typing import Self

from forkwright.grammar import closing
from forkwright.grammar.history import MatcherHistory
from forkwright.grammar.mask_builder import MaskBuilder
from forkwright.grammar.masks import is_empty
from forkwright.grammar.reader import ValueRead, Violation
from forkwright.grammar.work import WorkBudgetExceeded
from forkwright.protocol.errors import ConstraintError
from forkwright.protocol.step import Mask

_MAX_FORCED_TOKENS = 128
_NO_TOKEN = "no token can continue the text"


class Guide:
    """The `TokenConstraint` of a grammar. It is deterministic, and not thread-safe."""

    is_free = False

    def __init__(self, history: MatcherHistory, budget: int | None = None) -> None:
        self.finished = False
        """Whether the value is complete and valid, and takes no more tokens."""
        self.settled = 0
        """How many leading tokens can no longer be rolled back."""
        self.steered = False
        """Whether tokens were forced in order to close the value within the budget."""
        self._history = history
        self._mask_builder = MaskBuilder(history)
        self._budget = budget
        if budget is not None:
            self._record_ending(closing.first_ending(history), budget)

    @property
    def can_end(self) -> bool:
        history, bans = self._history, self._mask_builder.bans
        if (number := history.last.reader.number) and not number.may_end:
            return False
        return not history.healing and history.matcher.can_end() and not bans.forbids_end(history.text)

    def mask(self) -> Mask:
        """The bitmask of allowed next tokens. Raises `ConstraintError` if there is none."""
        mask = self._mask_builder.mask()
        if not self._mask_builder.is_in_free_string and is_empty(mask):
            raise self._error(_NO_TOKEN)
        return mask

    def fast_forward(self, limit: int) -> list[int]:
        """It stops before a token that would be rolled back: sampling that one may still go another way."""
        if self.finished or not (tokens := self._mask_builder.forced_tokens()):
            return []
        tokens, before = tokens[: min(limit, _MAX_FORCED_TOKENS)], self.fork()
        for index, token in enumerate(tokens):
            if self.finished or self._mask_builder.is_banned(token):
                return tokens[:index]
            if self.advance(token):
                vars(self).update(vars(before))
                return self.fast_forward(index) if index else []
        return tokens

    def copied_token(self) -> int | None:
        source, quote = self._history.source, self._history.quote
        return source.next_token(quote, self._history.vocabulary) if source and quote else None

    def values(self) -> list[ValueRead]:
        values, prefilled = self._history.last.reader.values(), self._history.steps[0].length
        return [one._replace(start=one.start - prefilled, end=one.end - prefilled) for one in values]

    def advance(self, token: int) -> int:
        """Accept an allowed token. Returns how many tokens, this one included, were rolled back instead."""
        if self._budget is None and self._mask_builder.skip(token):
            self.settled = self._history.count
            return 0
        count, is_steering = self._history.count + 1, bool(self._mask_builder.steering_left)
        try:
            self._accept(token)
        except Violation as violation:
            if is_steering:
                raise self._error(str(violation)) from None
            self._recover(violation)
        except WorkBudgetExceeded as error:
            raise self._error(f"the value cannot be checked: {error}") from None
        self.settled = count if self.finished else max(self.settled, self._count_settled())
        return 0 if self.finished else count - self._history.count

    def fork(self) -> Self:
        clone = copy.copy(self)
        clone._mask_builder = self._mask_builder.fork()
        clone._history = clone._mask_builder.history
        return clone

    def _accept(self, token: int) -> None:
        history = self._history
        if self._mask_builder.end_number(token, self.settled):
            if self._has_ending() and is_empty(self._mask_builder.mask()):
                self._steer()  # The number can neither end nor go on, and its point is settled.
            return
        if token in history.vocabulary.end_tokens and not history.healing:
            if not history.matcher.can_end():
                raise self._error("the value cannot end here")
            self._finish()
        elif self._mask_builder.accept(token, self.settled) and self._fits_budget(token):
            self._finish_if_due()

    def _finish_if_due(self) -> None:
        """Finish if only end tokens remain or the budget ends here. Raises `Violation` at a dead end."""
        history, builder = self._history, self._mask_builder
        pending_from = history.last.reader.pending_from()
        if self.can_end and is_empty(builder.mask() & ~history.vocabulary.end_mask):
            self._finish()
        elif history.count == self._budget and history.last.ending == ():
            self.steered = True
            self._finish()
        elif (builder.bans.prefixes or pending_from is not None) and is_empty(builder.mask()):
            if history.last.ending is None:
                raise Violation(_NO_TOKEN, history.text, pending_from or 0)
            builder.steer(history.count, 1)  # Ending a number has banned the known ending too.

    def _finish(self) -> None:
        self._history.last.reader.check_end(self._history.text)
        self._history.last.reader.verify(self._history.text)
        self.finished = True

    def _recover(self, violation: Violation) -> None:
        """Roll back after a failed check. If that leaves no allowed token, force the known ending."""
        if not self._mask_builder.ban_and_rollback(violation, self.settled):
            if not self._has_ending():
                raise self._error(f"{violation}, and no rewind mends it", violation.prefix)
            self._steer()

    def _count_settled(self) -> int:
        """How many leading tokens no later check or steering can roll back."""
        history = self._history
        if self._mask_builder.bracket_may_be_empty():
            return self.settled
        if history.last.ending is not None:
            return history.count
        if self._has_ending():
            return self.settled
        pending_from = history.last.reader.pending_from()
        return history.count if pending_from is None else history.count_within(pending_from)

    def _has_ending(self) -> bool:
        """Whether an ending is known from the last settled token. Only a guide with a budget has one."""
        return self._history.steps[self.settled].ending is not None

    def _fits_budget(self, token: int) -> bool:
        """Whether the token just pushed is kept.

        It is rolled back, and the last known ending is forced, if the ending after it does not fit the budget
        or if the budget runs out with no ending found.
        """
        if self._budget is None:
            return True
        room = self._budget - self._history.count
        ending = closing.next_ending(self._history, token, room)
        if self._record_ending(ending, room) or not self._has_ending() or (ending is None and room != 0):
            return True
        self._steer()
        return False

    def _record_ending(self, ending: tuple[int, ...] | None, room: int) -> bool:
        """Record `ending` for the current step if it fits in `room` tokens, and return whether it did."""
        if ending is None or len(ending) > room:
            return False
        self._history.set_ending(ending)
        return True

    def _steer(self) -> None:
        """Roll back to the last settled token, and force the next token of the ending known there.

        If that rolls back more than one token, the whole ending is forced.
        """
        force_all = self._history.count > self.settled + 1
        ending = self._history.steps[self.settled].ending or ()
        self._mask_builder.steer(self.settled, len(ending) + 1 if force_all else 1)
        self.steered = True

    def _error(self, message: str, text: bytes | None = None) -> ConstraintError:
        return ConstraintError(message, (text or self._history.text).decode(errors="ignore"))
