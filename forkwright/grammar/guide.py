"""What one generation holds of a grammar: masks, checks, rewinds and a budget."""

import copy
from typing import Self

from forkwright.grammar import closing, seams
from forkwright.grammar.bans import Bans
from forkwright.grammar.masks import allows, is_empty, mask_of
from forkwright.grammar.reader import Violation
from forkwright.grammar.trail import Trail
from forkwright.grammar.work import TooMuchWork
from forkwright.protocol.errors import ConstraintError
from forkwright.protocol.step import Mask

MAX_REWINDS = 256

_FAILURES_PER_RETREAT = 4
_FORCED_TOKENS = 128


class Guide:
    """Steers one generation to a valid value. It is deterministic, and not for several threads at once."""

    def __init__(self, trail: Trail, budget: int | None = None) -> None:
        self.finished = False
        """The value is whole and valid, and takes no more tokens."""
        self.settled = 0
        """How many leading tokens will never be taken back."""
        self.steered = False
        """Whether the budget overruled the model."""
        self._trail = trail
        self._vocabulary = trail.vocabulary
        self._budget = budget
        self._bans = Bans()
        self._dictated = 0
        self._mask: Mask | None = None
        self._offered_before: Mask | None = None
        if (
            budget is not None
            and (ending := closing.first_ending(trail)) is not None
            and len(ending) <= budget
        ):
            trail.note_ending(ending)

    @property
    def can_end(self) -> bool:
        trail = self._trail
        return not trail.healing and trail.matcher.can_end() and not self._bans.forbids_end(trail.text)

    def mask(self) -> Mask:
        """The tokens that may come next. There is always one."""
        if is_empty(mask := self._allowed()):
            raise self._error("no token can continue the text")
        return mask

    def forced_tokens(self) -> list[int]:
        """What must come next. `advance` takes each of them without a rewind."""
        if not (tokens := self._candidates()[:_FORCED_TOKENS]):
            return []
        trial = self.fork()
        for index, token in enumerate(tokens):
            if trial.finished or trial._is_banned(token) or trial.advance(token):
                return tokens[:index]
        return tokens

    def advance(self, token: int) -> int:
        """Takes an allowed token. Returns how many tokens, this one included, were taken back instead."""
        count, dictated = self._trail.count + 1, self._dictated > 0
        try:
            self._take(token)
        except Violation as violation:
            if dictated:
                raise self._error(str(violation)) from None
            self._rewind(violation)
        except TooMuchWork as error:
            raise self._error(f"the value cannot be checked: {error}") from None
        self.settled = count if self.finished else max(self.settled, self._safe_count())
        return 0 if self.finished else count - self._trail.count

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin._trail = self._trail.fork()
        return twin

    def _allowed(self) -> Mask:
        if self._mask is None:
            self._mask = self._dictation() if self._dictated else self._free_mask()
        return self._mask

    def _free_mask(self) -> Mask:
        trail, healing = self._trail, self._trail.healing
        mask = healing.mask if healing else trail.matcher.mask()
        for byte in trail.last.reader.barred(trail.text):
            mask = mask & ~self._vocabulary.starting_with(bytes([byte]))
        if self._bans.prefixes:
            mask = self._bans.apply(mask, trail.text, healing.owed if healing else b"", self._vocabulary)
        return mask | self._vocabulary.blanks if self._is_undecided() else seams.without_seams(mask, trail)

    def _dictation(self) -> Mask:
        tokens = (self._trail.last.ending or ())[:1] or self._vocabulary.end_tokens
        return mask_of(tokens, self._vocabulary.size)

    def _candidates(self) -> list[int]:
        if self.finished:
            return []
        if self._dictated:
            return list(self._trail.last.ending or ())[: self._dictated]
        if healing := self._trail.healing:
            alone = (healing.mask == mask_of([healing.token], self._vocabulary.size)).all()
            return [healing.token] if alone and healing.token not in self._vocabulary.end_tokens else []
        return self._trail.matcher.forced_tokens()

    def _is_banned(self, token: int) -> bool:
        return bool(self._bans.prefixes) and not allows(self._allowed(), token)

    def _take(self, token: int) -> None:
        trail, offered, dictated = self._trail, self._mask, self._dictated
        if token in self._vocabulary.end_tokens and not trail.healing:
            if not trail.matcher.can_end():
                raise self._error("the value cannot end here")
            self._finish()
        elif self._is_undecided() and allows(self._vocabulary.blanks, token):
            if not self._retakes_bracket(self._offered_before):
                self._mask = seams.without_closer(trail.matcher.mask() & ~self._vocabulary.blanks, trail)
        else:
            trail.push(token)
            self._mask, self._offered_before, self._dictated = None, offered, max(dictated - 1, 0)
            if not (dictated or seams.is_undecided(trail)) and self._retakes_bracket(offered):
                return
            if self._budget is None or self._keep_within(self._budget, token):
                self._finish_if_due()

    def _is_undecided(self) -> bool:
        return not (self._dictated or self._bans.prefixes) and seams.is_undecided(self._trail)

    def _retakes_bracket(self, offered: Mask | None) -> bool:
        """Takes back a bare bracket, if it was `offered` together with the quote that must follow it."""
        better = seams.quoted(self._trail)
        if (
            offered is None
            or better is None
            or self._trail.count <= self.settled
            or is_empty(better & offered)
        ):
            return False
        self._return_to(self._trail.count - 1)
        self._mask = better & offered
        return True

    def _finish_if_due(self) -> None:
        trail, held = self._trail, self._trail.last.reader.held()
        if self.can_end and is_empty(self._allowed() & ~self._vocabulary.end_mask):
            self._finish()
        elif trail.count == self._budget and trail.last.ending == ():
            self.steered = True
            self._finish()
        elif (self._bans.prefixes or held is not None) and is_empty(self._allowed()):
            raise Violation("no token can continue the text", trail.text, held or 0)

    def _finish(self) -> None:
        self._trail.last.reader.end(self._trail.text)
        self._trail.last.reader.verify(self._trail.text)
        self.finished = True

    def _return_to(self, count: int) -> None:
        self._trail.return_to(count)
        self._mask = self._offered_before = None

    def _safe_count(self) -> int:
        trail = self._trail
        if self._is_undecided():
            return self.settled
        if trail.last.ending is not None:
            return trail.count
        if self._has_ending():
            return self.settled
        held = trail.last.reader.held()
        return trail.count if held is None else trail.count_within(held)

    def _rewind(self, violation: Violation) -> None:
        """Bans the text, and takes back as little as leaves a way on."""
        trail = self._trail
        self._bans, self._mask = self._bans.after(violation), None
        if trail.text.startswith(violation.prefix) and trail.count > self.settled:
            self._return_to(trail.count - 1)
        self._retreat(violation.start)
        while is_empty(self._allowed()) and trail.count > self.settled:
            self._bans = self._bans.banning(trail.text)
            self._return_to(trail.count - 1)
        stuck = is_empty(self._allowed()) or trail.text.startswith(violation.prefix)
        if stuck or len(self._bans.faults) > MAX_REWINDS:
            if not self._has_ending():
                raise self._error(f"{violation}, and no rewind mends it", violation.prefix)
            self._steer()

    def _retreat(self, start: int) -> None:
        """A value that keeps failing at its end is wrong further back: at its middle, or its start."""
        trail = self._trail
        retreats, since = divmod(self._bans.faults.count(start), _FAILURES_PER_RETREAT)
        first = max(self.settled, trail.count_covering(start))
        if since or first >= trail.count:
            return
        count = (first + trail.count) // 2 if retreats % 2 else first
        self._bans = self._bans.suspecting(trail.text[: trail.steps[count + 1].length])
        self._return_to(count)

    def _has_ending(self) -> bool:
        """With a budget, what is settled is the last step from which an ending is known."""
        return self._trail.steps[self.settled].ending is not None

    def _keep_within(self, budget: int, token: int) -> bool:
        """Whether the token stays. It goes if the ending that it needs is too long, or if time is up."""
        room = budget - self._trail.count
        ending = closing.next_ending(self._trail, token, room)
        if ending is not None and len(ending) <= room:
            self._trail.note_ending(ending)
        elif self._has_ending() and (ending is not None or room == 0):
            self._steer()
            return False
        return True

    def _steer(self) -> None:
        """Dictates one token of the known ending; all of it, if the model had strayed far from there."""
        strayed = self._trail.count > self.settled + 1
        self._return_to(self.settled)
        self._dictated = len(self._trail.last.ending or ()) + 1 if strayed else 1
        self.steered = True

    def _error(self, message: str, text: bytes | None = None) -> ConstraintError:
        return ConstraintError(message, (text or self._trail.text).decode(errors="ignore"))
