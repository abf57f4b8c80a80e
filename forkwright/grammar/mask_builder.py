"""Builds a generation's next token mask from its matcher, its bans and the whitespace rules."""

import copy
from functools import lru_cache
from typing import Self

from forkwright.grammar import spellings, whitespace
from forkwright.grammar.bans import Bans
from forkwright.grammar.history import MatcherHistory
from forkwright.grammar.masks import allows, is_empty, mask_of
from forkwright.grammar.reader import Violation
from forkwright.protocol.step import Mask

MAX_ROLLBACKS = 256

_FAILURES_PER_BACKOFF = 4


class MaskBuilder:
    """Computes and caches the next mask, and advances or rolls back the history that it depends on.

    While steering, the mask holds only the next token of the known ending. No method rolls back the first
    `settled` tokens.
    """

    def __init__(self, history: MatcherHistory) -> None:
        self.history = history
        self.bans = Bans()
        self.steering_left = 0
        """How many more tokens are forced from the known ending."""
        self.is_in_free_string = False
        """Whether plain tokens leave the mask as it is. Most tokens of most JSON are such."""
        self._vocabulary = history.vocabulary
        self._mask: Mask | None = None
        self._previous_mask: Mask | None = None
        self._strict_at = -1
        """A text length at which the open number cannot be ended, because it is prefilled."""

    def mask(self) -> Mask:
        """The tokens to sample from. Inside a number that may be every token, as `spellings` explains."""
        history, mask = self.history, self._strict_mask()
        number = history.last.reader.number
        if not number or self.steering_left or history.healing or len(history.text) == self._strict_at:
            return mask
        return spellings.number_mask(number, mask, self._vocabulary)

    def forced_tokens(self) -> list[int]:
        """The candidates for fast-forward. The caller must still test them against bans and checks."""
        if self.is_in_free_string:
            return []
        if self.steering_left:
            return list(self.history.last.ending or ())[: self.steering_left]
        if healing := self.history.healing:
            alone = (healing.mask == mask_of([healing.token], self._vocabulary.size)).all()
            return [healing.token] if alone and healing.token not in self._vocabulary.end_tokens else []
        return spellings.forced_tokens(self.history)

    def is_banned(self, token: int) -> bool:
        return bool(self.bans.prefixes) and not allows(self._strict_mask(), token)

    def bracket_may_be_empty(self) -> bool:
        if self.steering_left or not whitespace.bracket_may_be_empty(self.history):
            return False
        return not self.bans.restrict(self.history.text)

    def skip(self, token: int) -> bool:
        """Push a plain token in a free string, and return whether it is one."""
        if is_plain := self.is_in_free_string and _is_plain(piece := self._vocabulary.token_bytes[token]):
            self.history.skip(piece)
        return is_plain

    def accept(self, token: int, settled: int) -> bool:
        """Push the token, and return whether it is kept.

        Whitespace after an opening bracket is never kept, and a bare bracket may be rolled back. The
        `whitespace` module explains both.
        """
        history, steering_left = self.history, self.steering_left
        if self.bracket_may_be_empty() and allows(self._vocabulary.whitespace_mask, token):
            if not self._retry_bracket(settled):
                mask = history.matcher.mask() & ~self._vocabulary.whitespace_mask
                self._mask = whitespace.without_closer(mask, history)
            return False
        history.push(token)
        self._mask, self._previous_mask, self.steering_left = None, self._mask, max(steering_left - 1, 0)
        self.is_in_free_string = not (steering_left or self.bans.prefixes) and _ends_in_free_string(history)
        if steering_left or whitespace.bracket_may_be_empty(history):
            return True
        return not self._retry_bracket(settled)

    def end_number(self, token: int, settled: int) -> bool:
        """End the open number if the grammar refuses `token`, and return whether it did."""
        history, number = self.history, self.history.last.reader.number
        if not number or allows(self._strict_mask(), token) or not allows(self.mask(), token):
            return False
        starts = [history.text[: number.start] + one for one in number.detours()]
        if len(starts[0]) <= history.steps[settled].length:
            self._strict_at = len(history.text)
            return True
        for prefix in starts:
            self.bans = self.bans.with_ban(prefix)
        self._rollback_to(history.count_within(len(starts[0]) - 1))
        self._leave_dead_end(settled)
        return True

    def ban_and_rollback(self, violation: Violation, settled: int) -> bool:
        """Ban the failed text, and roll back until some token is allowed.

        Returns False if that is impossible, or if more than `MAX_ROLLBACKS` checks have failed.
        """
        history = self.history
        self.bans, self._mask, self.is_in_free_string = self.bans.with_violation(violation), None, False
        if history.text.startswith(violation.prefix) and history.count > settled:
            self._rollback_to(history.count - 1)
        self._back_off(violation.start, settled)
        self._leave_dead_end(settled)
        is_stuck = is_empty(self.mask()) or history.text.startswith(violation.prefix)
        return not is_stuck and len(self.bans.failure_starts) <= MAX_ROLLBACKS

    def steer(self, count: int, length: int) -> None:
        """Keep the first `count` tokens, and force the next `length` from the ending known there."""
        self._rollback_to(count)
        self.steering_left = length

    def fork(self) -> Self:
        clone = copy.copy(self)
        clone.history = self.history.fork()
        return clone

    def _rollback_to(self, count: int) -> None:
        self.history.rollback_to(count)
        self._mask = self._previous_mask = None
        self.is_in_free_string = False

    def _leave_dead_end(self, settled: int) -> None:
        history = self.history
        while is_empty(self.mask()) and history.count > settled:
            self.bans = self.bans.with_ban(history.text)
            self._rollback_to(history.count - 1)

    def _strict_mask(self) -> Mask:
        if self._mask is None:
            self._mask = self._ending_mask() if self.steering_left else self._grammar_mask()
        return self._mask

    def _grammar_mask(self) -> Mask:
        history, healing = self.history, self.history.healing
        mask = healing.mask if healing else history.matcher.mask()
        if history.source and (quote := history.quote):
            mask = mask & history.source.mask(quote, self._vocabulary)
        for byte in self._blocked_bytes():
            mask = mask & ~self._vocabulary.starting_with(bytes([byte]))
        if (number := history.last.reader.number) and not number.may_end:
            mask = mask & ~self._vocabulary.end_mask
        if self.bans.prefixes:
            healed_bytes = healing.healed_bytes if healing else b""
            mask = self.bans.apply(mask, history.text, healed_bytes, self._vocabulary)
        if self.bracket_may_be_empty():
            return mask | self._vocabulary.whitespace_mask
        return whitespace.adjust_mask(mask, history)

    def _blocked_bytes(self) -> bytes:
        """Where a check has failed, `1.0` and `1e0` are blocked too: retrying them would only fail again."""
        reader, failures = self.history.last.reader, self.bans.failure_starts
        blocked = reader.blocked_bytes(self.history.text)
        if (
            failures
            and reader.number
            and (start := reader.pending_from()) is not None
            and start <= max(failures)
        ):
            return blocked + reader.number.respellings()
        return blocked

    def _ending_mask(self) -> Mask:
        tokens = (self.history.last.ending or ())[:1] or self._vocabulary.end_tokens
        return mask_of(tokens, self._vocabulary.size)

    def _retry_bracket(self, settled: int) -> bool:
        """Roll back a bare bracket if the previous mask also allowed it joined to the quote that must follow.

        The next mask then holds only those joined tokens. Returns whether it rolled back.
        """
        quoted, previous = whitespace.bracket_with_quote(self.history), self._previous_mask
        if quoted is None or previous is None or self.history.count <= settled or is_empty(quoted & previous):
            return False
        self._rollback_to(self.history.count - 1)
        self._mask = quoted & previous
        return True

    def _back_off(self, start: int, settled: int) -> None:
        """Roll back further if the value at byte `start` keeps failing, since its fault is probably earlier.

        After every few failures this returns to the value's middle or to its start, in turn, and soft-bans
        the token that was chosen there.
        """
        history = self.history
        backoffs, since = divmod(self.bans.failure_starts.count(start), _FAILURES_PER_BACKOFF)
        first = max(settled, history.count_covering(start))
        if since or first >= history.count:
            return
        count = (first + history.count) // 2 if backoffs % 2 else first
        self.bans = self.bans.with_soft_ban(history.text[: history.steps[count + 1].length])
        self._rollback_to(count)


def _ends_in_free_string(history: MatcherHistory) -> bool:
    last = history.last
    return last.reader.in_free_string(history.text) and _is_plain(last.piece.replace(b'"', b"_"))


@lru_cache(2**16)
def _is_plain(piece: bytes) -> bool:
    """Whole characters, with no quote or escape. A lone space has rules of its own, in `whitespace`."""
    return piece not in (b"", b" ") and not {'"', "\\", "\ufffd"} & set(piece.decode(errors="replace"))
