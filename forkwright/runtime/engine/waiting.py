"""The order in which waiting sequences get their turn."""

from bisect import bisect_left, insort
from operator import attrgetter

from forkwright.radix import RadixCache
from forkwright.runtime.engine.sequence import Sequence

WINDOW = 128
"""Only this many of the oldest compete, so a step costs the same however long the queue is."""

PATIENCE = 64
"""How often the oldest may be overtaken before it goes first whatever the cache holds."""

_rank_of = attrgetter("rank")


class WaitingQueue:
    """By priority, then by cached prefix, which uses pages while they are still there, then by age."""

    def __init__(self, cache: RadixCache) -> None:
        self._cache = cache
        self._sequences: list[Sequence] = []

    def __len__(self) -> int:
        return len(self._sequences)

    def add(self, sequence: Sequence) -> None:
        insort(self._sequences, sequence, key=_rank_of)

    def discard(self, sequence: Sequence) -> None:
        place = bisect_left(self._sequences, sequence.rank, key=_rank_of)
        if self._sequences[place : place + 1] == [sequence]:
            del self._sequences[place]

    def candidates(self) -> list[Sequence]:
        return sorted(self._sequences[:WINDOW], key=self._claim)

    def take(self, sequence: Sequence) -> None:
        if sequence is not self._sequences[0]:
            self._sequences[0].overtaken += 1
        self.discard(sequence)

    def _claim(self, sequence: Sequence) -> tuple[int, bool, int]:
        cached = self._cache.match(sequence.namespace, sequence.tokens, sequence.wanted_from).length
        return sequence.priority, sequence.overtaken < PATIENCE, -cached
