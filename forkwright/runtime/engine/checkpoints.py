"""Chooses where a step leaves checkpoints, for models with sliding windows or recurrent layers.

Such a model can resume a prefix only at a checkpoint. Sessions ask for them where a program forks and where
its turns end. Here are added those that only the scheduler can see.
"""

from collections.abc import Iterable

from forkwright.protocol.step import Chunk
from forkwright.radix import RadixCache, common_length
from forkwright.runtime.engine.sequence import Sequence

_INTERVAL_TOKENS = 1024
"""Periodic checkpoints bound what is recomputed when a later prompt diverges at an unforeseen place."""

_INTERVAL_WINDOWS = 16
"""A checkpoint keeps a whole window of pages, so with windows they are this many windows apart."""

_MAX_DRAFT_STATES = 8
"""Accepted draft tokens beyond these are computed again, which costs less than saving every state."""


class CheckpointPlanner:
    def __init__(self, cache: RadixCache) -> None:
        self._states = cache.states
        self._interval = max(_INTERVAL_TOKENS, _INTERVAL_WINDOWS * cache.layout.window)

    def plan(self, sequence: Sequence, chunk: Chunk, waiting: Iterable[Sequence]) -> None:
        """Add the sequence's checkpoints within the chunk, and tell the chunk what to read and write."""
        table = sequence.table
        assert table
        first_periodic = chunk.start - chunk.start % self._interval + self._interval
        sequence.checkpoints.update(range(first_periodic, chunk.stop + 1, self._interval))
        if chunk.start < sequence.wanted_from:
            sequence.checkpoints.update(_divergences(sequence, chunk, waiting))
        if self._states:
            drafted = range(len(sequence.tokens) + 1, chunk.stop + 1)
            for position in (*sequence.checkpoints_in(chunk), *drafted[:_MAX_DRAFT_STATES], chunk.stop):
                self._states.save_if_room(table, position)
        chunk.window_pages, chunk.state, chunk.saves = table.window_pages, table.state_page, table.saves


def _divergences(sequence: Sequence, chunk: Chunk, waiting: Iterable[Sequence]) -> Iterable[int]:
    """Where waiting sequences that share the chunk's prefix can resume from it."""
    ahead = slice(chunk.start, chunk.stop + 1)
    for other in waiting:
        if other.shares_next_token(sequence):
            shared = chunk.start + common_length(other.keys[ahead], sequence.keys[ahead])
            if (position := min(shared, other.wanted_from)) <= chunk.stop:
                yield position
