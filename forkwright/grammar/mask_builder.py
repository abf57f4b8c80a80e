"""The tokens that one generation is offered next."""

import copy
from typing import Self

from forkwright.grammar import whitespace
from forkwright.grammar.bans import Bans
from forkwright.grammar.history import MatcherHistory
from forkwright.grammar.masks import allows, is_empty, mask_of
from forkwright.grammar.reader import Violation
from forkwright.protocol.step import Mask

MAX_REWINDS = 256

_FAILURES_PER_RETREAT = 4


class MaskBuilder:
    """The matcher's tokens without bans and seams, or a dictated ending. It moves the trail that it is given.

    Nothing here goes back past the `settled` tokens that its caller names.
    """

    def __init__(self, trail: MatcherHistory) -> None:
        self.trail = trail
        self.bans = Bans()
        self.dictated = 0
        """For how many more tokens only the known ending is offered."""
        self._vocabulary = trail.vocabulary
        self._mask: Mask | None = None
        self._previous_mask: Mask | None = None

    def mask(self) -> Mask:
        if self._mask is None:
            self._mask = self._dictation() if self.dictated else self._free_mask()
        return self._mask

    def forced_tokens(self) -> list[int]:
        """What must come next, unless a ban or a check has something against it."""
        if self.dictated:
            return list(self.trail.last.ending or ())[: self.dictated]
        if healing := self.trail.healing:
            alone = (healing.mask == mask_of([healing.token], self._vocabulary.size)).all()
            return [healing.token] if alone and healing.token not in self._vocabulary.end_tokens else []
        return self.trail.matcher.forced_tokens()

    def is_banned(self, token: int) -> bool:
        return bool(self.bans.prefixes) and not allows(self.mask(), token)

    def is_undecided(self) -> bool:
        return not (self.dictated or self.bans.prefixes) and whitespace.is_undecided(self.trail)

    def take(self, token: int, settled: int) -> bool:
        """Whether the token stays. White space after a bracket never does, and a bare bracket may not."""
        trail, dictated = self.trail, self.dictated
        if self.is_undecided() and allows(self._vocabulary.blanks, token):
            if not self._retakes_bracket(settled):
                self._mask = whitespace.without_closer(trail.matcher.mask() & ~self._vocabulary.blanks, trail)
            return False
        trail.push(token)
        self._mask, self._previous_mask, self.dictated = None, self._mask, max(dictated - 1, 0)
        return bool(dictated) or whitespace.is_undecided(trail) or not self._retakes_bracket(settled)

    def rewind(self, violation: Violation, settled: int) -> bool:
        """Bans the text, and takes back as little as leaves a way on. Returns whether there is one."""
        trail = self.trail
        self.bans, self._mask = self.bans.after(violation), None
        if trail.text.startswith(violation.prefix) and trail.count > settled:
            self.return_to(trail.count - 1)
        self._retreat(violation.start, settled)
        while is_empty(self.mask()) and trail.count > settled:
            self.bans = self.bans.banning(trail.text)
            self.return_to(trail.count - 1)
        is_stuck = is_empty(self.mask()) or trail.text.startswith(violation.prefix)
        return not is_stuck and len(self.bans.faults) <= MAX_REWINDS

    def return_to(self, count: int) -> None:
        self.trail.return_to(count)
        self._mask = self._previous_mask = None

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin.trail = self.trail.fork()
        return twin

    def _free_mask(self) -> Mask:
        trail, healing = self.trail, self.trail.healing
        mask = healing.mask if healing else trail.matcher.mask()
        for byte in trail.last.reader.barred(trail.text):
            mask = mask & ~self._vocabulary.starting_with(bytes([byte]))
        if self.bans.prefixes:
            mask = self.bans.apply(mask, trail.text, healing.owed if healing else b"", self._vocabulary)
        return (
            mask | self._vocabulary.blanks if self.is_undecided() else whitespace.without_seams(mask, trail)
        )

    def _dictation(self) -> Mask:
        tokens = (self.trail.last.ending or ())[:1] or self._vocabulary.end_tokens
        return mask_of(tokens, self._vocabulary.size)

    def _retakes_bracket(self, settled: int) -> bool:
        """Takes back a bare bracket, if it was offered together with the quote that must follow it."""
        quoted, offered = whitespace.quoted(self.trail), self._previous_mask
        if quoted is None or offered is None or self.trail.count <= settled or is_empty(quoted & offered):
            return False
        self.return_to(self.trail.count - 1)
        self._mask = quoted & offered
        return True

    def _retreat(self, start: int, settled: int) -> None:
        """A value that keeps failing at its end is wrong further back: at its middle, or its start."""
        trail = self.trail
        retreats, since = divmod(self.bans.faults.count(start), _FAILURES_PER_RETREAT)
        first = max(settled, trail.count_covering(start))
        if since or first >= trail.count:
            return
        count = (first + trail.count) // 2 if retreats % 2 else first
        self.bans = self.bans.suspecting(trail.text[: trail.steps[count + 1].length])
        self.return_to(count)
