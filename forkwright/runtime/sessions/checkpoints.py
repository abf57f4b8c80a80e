"""Where a program's later calls are likely to leave a prompt: at its forks, and where its turns end.

A model with sliding windows or recurrent layers can resume a prefix only where it kept a checkpoint.
"""

from collections.abc import Collection
from functools import partial

from forkwright.protocol.errors import Error
from forkwright.protocol.events import Context
from forkwright.protocol.transcript import Transcript
from forkwright.radix import common_length
from forkwright.runtime.sessions.context import SessionContext
from forkwright.runtime.sessions.workers import Work


class ForkPoint:
    """The context in which a state was forked. Its branches share the work of tokenizing it."""

    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript
        self._work: Work[Context] | None = None

    async def position_in(self, prompt: list[int], session: SessionContext) -> int:
        if self._work is None:
            describe = partial(session.preparer.describe, self._transcript, with_tokens=True)
            self._work = session.workers.start(describe, session.preparer.is_quick(self._transcript))
        try:
            tokens = (await self._work.result()).token_ids
        except Error:  # A template may refuse a conversation until a branch has added to it.
            return 0
        # In another branch, the last token may merge with the text after it.
        return common_length(tokens[:-1], prompt)


def turn_ends(prompt: list[int], end_tokens: Collection[int]) -> list[int]:
    """After the first turn and the last two.

    Other requests share the first, or all but the last. The next turn may render what follows the last
    differently, as templates do that open the model's reasoning.
    """
    ends = [position for position, token in enumerate(prompt, 1) if token in end_tokens]
    return ends[:1] + ends[-2:]
