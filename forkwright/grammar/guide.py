"""What one generation holds of a grammar: a matcher, with healing, checks, bans and a budget around it."""

import copy
from bisect import bisect_left, bisect_right
from typing import NamedTuple, Self

from forkwright.grammar.bans import Bans
from forkwright.grammar.closing import Search
from forkwright.grammar.engines.base import Matcher
from forkwright.grammar.masks import allows, is_empty, mask_of
from forkwright.grammar.reader import Reader, Violation
from forkwright.grammar.vocabulary import Vocabulary
from forkwright.grammar.work import TooMuchWork
from forkwright.protocol.errors import ConstraintError
from forkwright.protocol.step import Mask

MAX_REWINDS = 256

_FAILURES_PER_RETREAT = 4
_FORCED_TOKENS = 128
_SEARCH_INTERVAL = 8


class Healing(NamedTuple):
    """The first token must be in `mask`, and the bytes that it `owes` the prompt are no part of the value."""

    token: int
    owed: bytes
    mask: Mask


class _Step(NamedTuple):
    """The state after some number of tokens."""

    length: int
    """Of the text, in bytes."""
    fed: int
    """How many tokens the matcher took for the last one."""
    reader: Reader
    ending: tuple[int, ...] | None = None
    """Tokens that would finish the value within the budget, if there is a budget and some are known."""


class Guide:
    """Steers one generation to a valid value. It is deterministic, and not for several threads at once."""

    def __init__(
        self,
        matcher: Matcher,
        reader: Reader,
        vocabulary: Vocabulary,
        healing: Healing | None,
        budget: int | None,
    ) -> None:
        self.finished = False
        """The value is whole and valid, and takes no more tokens."""
        self.settled = 0
        """How many leading tokens will never be taken back."""
        self.steered = False
        """Whether the budget overruled the model."""
        self._matcher = matcher
        self._vocabulary = vocabulary
        self._healing = healing
        self._budget = budget
        self._text = b""
        self._steps = [_Step(0, 0, reader)]
        self._bans = Bans()
        self._dictated = 0
        self._mask: Mask | None = None
        if budget is not None:
            self._plan_first_ending(budget)

    @property
    def can_end(self) -> bool:
        return not self._owes() and self._matcher.can_end() and not self._bans.forbids_end(self._text)

    def mask(self) -> Mask:
        """The tokens that may come next. There is always one."""
        if is_empty(mask := self._allowed()):
            raise self._error("no token can continue the text")
        return mask

    def forced_tokens(self) -> list[int]:
        """What must come next. `advance` takes each of them without a rewind."""
        trial, tokens = self, self._candidates()[:_FORCED_TOKENS]
        for index, token in enumerate(tokens):
            trial = self.fork() if trial is self else trial
            if trial.finished or trial._is_banned(token) or trial.advance(token):
                return tokens[:index]
        return tokens

    def advance(self, token: int) -> int:
        """Takes an allowed token. Returns how many tokens, this one included, were taken back instead."""
        count, dictated = len(self._steps), self._dictated > 0
        try:
            self._take(token)
        except Violation as violation:
            if dictated:
                raise self._error(str(violation)) from None
            self._rewind(violation)
        except TooMuchWork as error:
            raise self._error(f"the value cannot be checked: {error}") from None
        self.settled = count if self.finished else max(self.settled, self._safe_count())
        return 0 if self.finished else count - self._count()

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin._matcher, twin._steps = self._matcher.fork(), self._steps.copy()
        return twin

    def _count(self) -> int:
        return len(self._steps) - 1

    def _owes(self) -> Healing | None:
        return self._healing if len(self._steps) == 1 else None

    def _allowed(self) -> Mask:
        if self._mask is None:
            self._mask = self._dictation() if self._dictated else self._free_mask()
        return self._mask

    def _free_mask(self) -> Mask:
        healing = self._owes()
        mask = healing.mask if healing else self._matcher.mask()
        reader = self._steps[-1].reader
        for byte in reader.barred(self._text):
            mask = mask & ~self._vocabulary.starting_with(bytes([byte]))
        # A model that wanted a number takes the bare space, and is then lost among tokens it has never seen.
        if reader.joins_space(self._text) and not is_empty(joined := mask & ~self._vocabulary.lone_spaces):
            mask = joined
        if self._bans.prefixes:
            mask = self._bans.apply(mask, self._text, healing.owed if healing else b"", self._vocabulary)
        return mask

    def _candidates(self) -> list[int]:
        if self.finished:
            return []
        if self._dictated:
            return list(self._steps[-1].ending or ())[: self._dictated]
        if healing := self._owes():
            alone = (healing.mask == mask_of([healing.token], self._vocabulary.size)).all()
            return [healing.token] if alone and healing.token not in self._vocabulary.end_tokens else []
        return self._matcher.forced_tokens()

    def _is_banned(self, token: int) -> bool:
        return bool(self._bans.prefixes) and not allows(self._allowed(), token)

    def _take(self, token: int) -> None:
        if token in self._vocabulary.end_tokens and not self._owes():
            if not self._matcher.can_end():
                raise self._error("the value cannot end here")
            self._finish()
            return
        self._push(token)
        if self._budget is not None and not self._keep_within(self._budget, token):
            return
        if self.can_end and is_empty(self._allowed() & ~self._vocabulary.end_mask):
            self._finish()
        elif self._count() == self._budget and self._steps[-1].ending == ():
            self.steered = True
            self._finish()
        elif (self._bans.prefixes or self._steps[-1].reader.held() is not None) and is_empty(self._allowed()):
            raise Violation("no token can continue the text", self._text, self._steps[-1].reader.held() or 0)

    def _push(self, token: int) -> None:
        healing = self._owes()
        piece = self._vocabulary.token_bytes[token][len(healing.owed) if healing else 0 :]
        tokens = self._vocabulary.spell_greedily(piece) or () if healing else (token,)
        self._matcher.advance(tokens)
        text = self._text + piece
        try:
            reader = self._steps[-1].reader.read(text, len(self._text))
        except Violation:
            self._matcher.roll_back(len(tokens))
            raise
        self._steps.append(_Step(len(text), len(tokens), reader))
        self._text, self._mask, self._dictated = text, None, max(self._dictated - 1, 0)

    def _return_to(self, count: int) -> None:
        self._matcher.roll_back(sum(step.fed for step in self._steps[count + 1 :]))
        del self._steps[count + 1 :]
        self._text, self._mask = self._text[: self._steps[-1].length], None

    def _finish(self) -> None:
        self._steps[-1].reader.end(self._text)
        self._steps[-1].reader.verify(self._text)
        self.finished = True

    def _safe_count(self) -> int:
        if self._steps[-1].ending is not None:
            return self._count()
        if self._has_ending():
            return self.settled
        held = self._steps[-1].reader.held()
        return self._count() if held is None else bisect_right(self._steps, held, key=_length) - 1

    def _rewind(self, violation: Violation) -> None:
        """Bans the text, and takes back as little as leaves a way on."""
        self._bans, self._mask = self._bans.after(violation), None
        if self._text.startswith(violation.prefix) and self._count() > self.settled:
            self._return_to(self._count() - 1)
        self._retreat(violation.start)
        while is_empty(self._allowed()) and self._count() > self.settled:
            self._bans = self._bans.banning(self._text)
            self._return_to(self._count() - 1)
        stuck = is_empty(self._allowed()) or self._text.startswith(violation.prefix)
        if stuck or len(self._bans.faults) > MAX_REWINDS:
            if not self._has_ending():
                raise self._error(f"{violation}, and no rewind mends it", violation.prefix)
            self._steer()

    def _retreat(self, start: int) -> None:
        """A value that keeps failing at its end is wrong further back: in turn at its middle and its start."""
        retreats, since = divmod(self._bans.faults.count(start), _FAILURES_PER_RETREAT)
        first = max(self.settled, bisect_left(self._steps, start, key=_length))
        if since or first >= self._count():
            return
        count = (first + self._count()) // 2 if retreats % 2 else first
        suspect = self._text[: self._steps[count + 1].length]
        self._return_to(count)
        self._bans = self._bans.suspecting(suspect)

    def _has_ending(self) -> bool:
        """With a budget, what is settled is the last step from which an ending is known."""
        return self._steps[self.settled].ending is not None

    def _plan_first_ending(self, budget: int) -> None:
        ending = Search(self._matcher, self._vocabulary).ending(self._steps[0].reader, b"")
        if ending is not None and self._healing:
            ending = (self._healing.token, *ending)
        if ending is not None and len(ending) <= budget:
            self._steps[0] = self._steps[0]._replace(ending=ending)

    def _keep_within(self, budget: int, token: int) -> bool:
        """Whether the token stays. It goes if the ending that it needs is too long, or if time is up."""
        room = budget - self._count()
        ending = self._next_ending(token, room)
        if ending is not None and len(ending) <= room:
            self._steps[-1] = self._steps[-1]._replace(ending=ending)
        elif self._has_ending() and (ending is not None or room == 0):
            self._steer()
            return False
        return True

    def _next_ending(self, token: int, room: int) -> tuple[int, ...] | None:
        old, reader = self._steps[-2].ending, self._steps[-1].reader
        if old and old[0] == token:
            return old[1:]
        search = Search(self._matcher, self._vocabulary)
        if old is not None and len(old) < room and search.is_ending(reader, self._text, old):
            return old
        # A search that failed is slow, and would mostly fail again at once.
        if old is None and room % _SEARCH_INTERVAL:
            return None
        return search.ending(reader, self._text)

    def _steer(self) -> None:
        """Dictates one token of the known ending; all of it, if the model had strayed far from there."""
        strayed = self._count() > self.settled + 1
        self._return_to(self.settled)
        self._dictated = len(self._steps[-1].ending or ()) + 1 if strayed else 1
        self.steered = True

    def _dictation(self) -> Mask:
        return mask_of(
            (self._steps[-1].ending or ())[:1] or self._vocabulary.end_tokens, self._vocabulary.size
        )

    def _error(self, message: str, text: bytes | None = None) -> ConstraintError:
        return ConstraintError(message, (text or self._text).decode(errors="ignore"))


def _length(step: _Step) -> int:
    return step.length
