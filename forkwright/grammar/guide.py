"""What one generation holds of a grammar: when its value is finished, what is settled, and its budget."""

import copy
from typing import Self

from forkwright.grammar import closing
from forkwright.grammar.history import MatcherHistory
from forkwright.grammar.mask_builder import MaskBuilder
from forkwright.grammar.masks import is_empty
from forkwright.grammar.reader import Violation
from forkwright.grammar.work import WorkBudgetExceeded
from forkwright.protocol.errors import ConstraintError
from forkwright.protocol.step import Mask

_FORCED_TOKENS = 128
_NO_TOKEN = "no token can continue the text"


class Guide:
    """Steers one generation to a valid value. It is deterministic, and not for several threads at once."""

    is_free = False

    def __init__(self, trail: MatcherHistory, budget: int | None = None) -> None:
        self.finished = False
        """The value is whole and valid, and takes no more tokens."""
        self.settled = 0
        """How many leading tokens will never be taken back."""
        self.steered = False
        """Whether the budget overruled the model."""
        self._trail = trail
        self._offer = MaskBuilder(trail)
        self._budget = budget
        if budget is not None:
            self._adopt(closing.first_ending(trail), budget)

    @property
    def can_end(self) -> bool:
        trail = self._trail
        return not trail.healing and trail.matcher.can_end() and not self._offer.bans.forbids_end(trail.text)

    def mask(self) -> Mask:
        """The tokens that may come next. There is always one."""
        if is_empty(mask := self._offer.mask()):
            raise self._error(_NO_TOKEN)
        return mask

    def forced_tokens(self) -> list[int]:
        """What must come next. `advance` takes each of them without a rewind."""
        if self.finished or not (tokens := self._offer.forced_tokens()[:_FORCED_TOKENS]):
            return []
        trial = self.fork()
        for index, token in enumerate(tokens):
            if trial.finished or trial._offer.is_banned(token) or trial.advance(token):
                return tokens[:index]
        return tokens

    def advance(self, token: int) -> int:
        """Takes an allowed token. Returns how many tokens, this one included, were taken back instead."""
        count, dictated = self._trail.count + 1, self._offer.dictated
        try:
            self._take(token)
        except Violation as violation:
            if dictated:
                raise self._error(str(violation)) from None
            self._mend(violation)
        except WorkBudgetExceeded as error:
            raise self._error(f"the value cannot be checked: {error}") from None
        self.settled = count if self.finished else max(self.settled, self._safe_count())
        return 0 if self.finished else count - self._trail.count

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin._offer = self._offer.fork()
        twin._trail = twin._offer.trail
        return twin

    def _take(self, token: int) -> None:
        trail = self._trail
        if token in trail.vocabulary.end_tokens and not trail.healing:
            if not trail.matcher.can_end():
                raise self._error("the value cannot end here")
            self._finish()
        elif self._offer.take(token, self.settled) and self._fits_budget(token):
            self._finish_if_due()

    def _finish_if_due(self) -> None:
        trail, offer, held = self._trail, self._offer, self._trail.last.reader.held()
        if self.can_end and is_empty(offer.mask() & ~trail.vocabulary.end_mask):
            self._finish()
        elif trail.count == self._budget and trail.last.ending == ():
            self.steered = True
            self._finish()
        elif (offer.bans.prefixes or held is not None) and is_empty(offer.mask()):
            raise Violation(_NO_TOKEN, trail.text, held or 0)

    def _finish(self) -> None:
        self._trail.last.reader.end(self._trail.text)
        self._trail.last.reader.verify(self._trail.text)
        self.finished = True

    def _mend(self, violation: Violation) -> None:
        if not self._offer.rewind(violation, self.settled):
            if not self._has_ending():
                raise self._error(f"{violation}, and no rewind mends it", violation.prefix)
            self._steer()

    def _safe_count(self) -> int:
        trail = self._trail
        if self._offer.is_undecided():
            return self.settled
        if trail.last.ending is not None:
            return trail.count
        if self._has_ending():
            return self.settled
        held = trail.last.reader.held()
        return trail.count if held is None else trail.count_within(held)

    def _has_ending(self) -> bool:
        """With a budget, what is settled is the last step from which an ending is known."""
        return self._trail.steps[self.settled].ending is not None

    def _fits_budget(self, token: int) -> bool:
        """Whether the token stays. It goes if the ending that it needs is too long, or if time is up."""
        if self._budget is None:
            return True
        room = self._budget - self._trail.count
        ending = closing.next_ending(self._trail, token, room)
        if self._adopt(ending, room) or not self._has_ending() or (ending is None and room != 0):
            return True
        self._steer()
        return False

    def _adopt(self, ending: tuple[int, ...] | None, room: int) -> bool:
        if ending is None or len(ending) > room:
            return False
        self._trail.note_ending(ending)
        return True

    def _steer(self) -> None:
        """Dictates one token of the known ending; all of it, if the model had strayed far from there."""
        strayed = self._trail.count > self.settled + 1
        self._offer.return_to(self.settled)
        self._offer.dictated = len(self._trail.last.ending or ()) + 1 if strayed else 1
        self.steered = True

    def _error(self, message: str, text: bytes | None = None) -> ConstraintError:
        return ConstraintError(message, (text or self._trail.text).decode(errors="ignore"))
