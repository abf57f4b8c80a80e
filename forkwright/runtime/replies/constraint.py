"""One mask over a whole reply, made of its stages' masks."""

import copy
from bisect import bisect_right
from functools import reduce
from operator import itemgetter, or_
from typing import Self

from forkwright.grammar.masks import allows
from forkwright.protocol.step import Mask
from forkwright.runtime.replies.plan import OpenStages, ReplyPart, ReplyPlan


class ReplyConstraint:
    """Follows every way that the tokens so far leave open. Mostly the first token of a stage picks one."""

    def __init__(self, plan: ReplyPlan) -> None:
        self.finished = False
        self.steered = False
        self._plan = plan
        self._count = 0
        self._done: tuple[tuple[int, ReplyPart], ...] = ()
        """Where each earlier stage ended."""
        self._ways: OpenStages = plan.first()

    @property
    def settled(self) -> int:
        first, *others = self._ways.values() or [None]
        start = self._done[-1][0] if self._done else 0
        return start + (first.settled if first and not others else 0)

    @property
    def is_free(self) -> bool:
        """Whether no grammar rules here, so that stop tokens and a spent budget are ordinary endings."""
        return any(way.is_free for way in self._ways.values())

    @property
    def can_end(self) -> bool:
        return any(way.can_end for way in self._ways.values())

    def part_of(self, index: int) -> ReplyPart:
        """What the reply's token at this index belongs to."""
        stage = bisect_right(self._done, index, key=itemgetter(0))
        return self._done[stage][1] if stage < len(self._done) else next(iter(self._ways))

    def closes_stage(self, index: int) -> bool:
        return any(end == index + 1 for end, _ in self._done)

    def mask(self) -> Mask:
        return reduce(or_, [way.mask() for way in self._ways.values()])

    def forced_tokens(self) -> list[int]:
        return next(iter(self._ways.values())).forced_tokens() if len(self._ways) == 1 else []

    def advance(self, token: int) -> int:
        if len(self._ways) > 1:
            self._narrow(token)
        taken_back = {part: way.advance(token) for part, way in self._ways.items()}
        # A way that wants a rewind yields to any that does not.
        least = min(taken_back.values())
        self._ways = {part: way for part, way in self._ways.items() if taken_back[part] == least}
        self._count += 1 - least
        for part, way in self._ways.items():
            self.steered |= way.steered
            if way.finished:
                self._go_on(part)
                break
        return least

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin._ways = {part: way.fork() for part, way in self._ways.items()}
        return twin

    def _narrow(self, token: int) -> None:
        """Free text allows everything, so it is only what remains when no other way wants the token."""
        open_ways = {part: way for part, way in self._ways.items() if allows(way.mask(), token)}
        particular = {part: way for part, way in open_ways.items() if not way.is_free}
        self._ways = particular or open_ways

    def _go_on(self, part: ReplyPart) -> None:
        was_free = self._ways[part].is_free
        self._done = (*self._done, (self._count, part))
        self._ways = self._plan.after([part for _, part in self._done], self._count, was_free)
        self.finished = not self._ways
