"""The order in which waiting sequences are admitted."""

from bisect import bisect_left, insort
from operator import attrgetter

from forkwright.radix import RadixCache
from forkwright.runtime.engine.sequence import Sequence

WINDOW = 128
"""Only this many of the oldest are considered, so a step costs the same however long the queue is."""

MAX_OVERTAKEN = 64
"""Once the oldest has been passed over this often, it goes first whatever the cache holds."""

_order_of = attrgetter("order")


class WaitingQueue:
    """Ordered by priority, then by longest cached prefix (to use it before it is evicted), then by age."""

    def __init__(self, cache: RadixCache) -> None:
        self._cache = cache
        self._sequences: list[Sequence] = []

    def __len__(self) -> int:
        return len(self._sequences)

    def add(self, sequence: Sequence) -> None:
        insort(self._sequences, sequence, key=_order_of)

    def discard(self, sequence: Sequence) -> None:
        place = bisect_left(self._sequences, sequence.order, key=_order_of)
        if self._sequences[place : place + 1] == [sequence]:
            del self._sequences[place]

    def candidates(self) -> list[Sequence]:
        return sorted(self._sequences[:WINDOW], key=self._admission_key)

    def take(self, sequence: Sequence) -> None:
        if sequence is not self._sequences[0]:
            self._sequences[0].overtaken += 1
        self.discard(sequence)

    def _admission_key(self, sequence: Sequence) -> tuple[int, bool, int]:
        cached = self._cache.match(sequence.namespace, sequence.tokens, sequence.wanted_from).length
        return sequence.priority, sequence.overtaken < MAX_OVERTAKEN, -cached
