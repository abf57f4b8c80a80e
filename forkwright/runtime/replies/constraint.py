"""Combines the masks of a reply's stages into one constraint for the whole reply."""

import copy
from bisect import bisect_right
from functools import reduce
from operator import attrgetter, or_
from typing import NamedTuple, Self

from forkwright.grammar.constraint import TokenConstraint
from forkwright.grammar.masks import allows
from forkwright.grammar.reader import ValueRead
from forkwright.protocol.step import Mask
from forkwright.runtime.replies.plan import OpenStages, ReplyPlan
from forkwright.runtime.replies.stages import FreeText, ReplyPart


class _FinishedStage(NamedTuple):
    end: int
    part: ReplyPart
    stage: TokenConstraint


class ReplyConstraint:
    """Tracks every stage that the tokens so far could belong to. Usually a stage's first token decides."""

    def __init__(self, plan: ReplyPlan) -> None:
        self.finished = False
        self.steered = False
        self.plan = plan
        self._count = 0
        self._done: tuple[_FinishedStage, ...] = ()
        self._stages: OpenStages = plan.first()

    @property
    def settled(self) -> int:
        first, *others = self._stages.values() or [None]
        start = self._done[-1].end if self._done else 0
        return start + (first.settled if first and not others else 0)

    @property
    def is_free(self) -> bool:
        """Whether this is unconstrained text, which a stop token or the token budget may end anywhere."""
        return any(stage.is_free for stage in self._stages.values())

    @property
    def can_end(self) -> bool:
        return any(stage.can_end for stage in self._stages.values())

    def part_of(self, index: int) -> ReplyPart:
        """The part that the reply's token at `index` belongs to."""
        at = bisect_right(self._done, index, key=attrgetter("end"))
        return self._done[at].part if at < len(self._done) else next(iter(self._stages))

    def mask(self) -> Mask:
        return reduce(or_, [stage.mask() for stage in self._stages.values()])

    def fast_forward(self, limit: int) -> list[int]:
        if len(self._stages) != 1:
            return []
        [(part, stage)] = self._stages.items()
        if tokens := stage.fast_forward(limit):
            self._count += len(tokens)
            self.steered |= stage.steered
            if stage.finished:
                self._finish_stage(part)
        return tokens

    def copied_token(self) -> int | None:
        return next(iter(self._stages.values())).copied_token() if len(self._stages) == 1 else None

    def values(self) -> list[ValueRead]:
        return [one for _, part, stage in self._done if part is ReplyPart.ANSWER for one in stage.values()]

    def quoted_arguments(self, count: int) -> dict[str, str]:
        """The quotes in the first `count` calls, by pointers such as `/tool_calls/0/arguments/city`."""
        quotes, calls = {}, 0
        for part, block in (*(done[1:] for done in self._done), *self._stages.items()):
            for value in block.values() if part is ReplyPart.CALLS else ():
                steps = value.pointer.split("/")[1:]
                in_call = steps[1:] if steps and steps[0].isdigit() else steps
                if value.quote is not None and calls < count:
                    quotes["/".join(["/tool_calls", str(calls), "arguments", *in_call[1:]])] = value.quote
                calls += len(in_call) == 1 and value.is_container  # Its arguments have ended.
        return quotes

    def advance(self, token: int) -> int:
        if len(self._stages) > 1:
            self._narrow(token)
        rolled_back = {part: stage.advance(token) for part, stage in self._stages.items()}
        # Keep only the stages that roll back the fewest tokens.
        least = min(rolled_back.values())
        self._stages = {part: stage for part, stage in self._stages.items() if rolled_back[part] == least}
        self._count += 1 - least
        for part, stage in self._stages.items():
            self.steered |= stage.steered
            if stage.finished:
                self._finish_stage(part)
                # A trigger of one token need not be sampled again: the next stage takes it.
                if least == 1 and isinstance(stage, FreeText) and allows(self.mask(), token):
                    return self.advance(token)
                break
        return least

    def fork(self) -> Self:
        clone = copy.copy(self)
        clone._stages = {part: stage.fork() for part, stage in self._stages.items()}
        return clone

    def _narrow(self, token: int) -> None:
        """Keep the stages that allow the token. Free text allows any, so it is kept only if no other does."""
        allowing = {part: stage for part, stage in self._stages.items() if allows(stage.mask(), token)}
        constrained = {part: stage for part, stage in allowing.items() if not stage.is_free}
        self._stages = constrained or allowing

    def _finish_stage(self, part: ReplyPart) -> None:
        stage = self._stages[part]
        triggered = stage.next_part if isinstance(stage, FreeText) else None
        self._done = (*self._done, _FinishedStage(self._count, part, stage))
        self._stages = self.plan.after([done.part for done in self._done], self._count, triggered)
        self.finished = not self._stages
