"""The order in which waiting sequences are admitted."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from operator import attrgetter

from forkwright.radix import RadixCache
from forkwright.runtime.engine.sequence import Sequence

WINDOW = 128
"""Only this many of the oldest are considered, so a step costs the same however long the queue is."""

MAX_OVERTAKEN = 64
"""Once the oldest has been passed over this often, it goes first whatever the cache holds."""

_order_of = attrgetter("order")
_size_of = attrgetter("priority", "prefill_tokens", "arrival")


class WaitingQueue:
    """Ordered by priority, then by longest cached prefix (to use it before it is evicted), then by age."""

    def __init__(self, cache: RadixCache) -> None:
        self._cache = cache
        self._sequences: list[Sequence] = []
        self._by_size: list[Sequence] = []

    def __len__(self) -> int:
        return len(self._sequences)

    @property
    def oldest(self) -> list[Sequence]:
        return self._sequences[:WINDOW]

    def add(self, sequence: Sequence) -> None:
        sequence.prefill_tokens = len(sequence.tokens) - self._cached_tokens(sequence)
        insort(self._sequences, sequence, key=_order_of)
        insort(self._by_size, sequence, key=_size_of)

    def discard(self, sequence: Sequence) -> None:
        for sequences, key in ((self._sequences, _order_of), (self._by_size, _size_of)):
            place = bisect_left(sequences, key(sequence), key=key)
            if sequences[place : place + 1] == [sequence]:
                del sequences[place]

    def shortest(self, budget: int) -> list[Sequence]:
        """The shortest prefills that fit in the budget together. They need not wait behind long ones."""
        chosen: list[Sequence] = []
        if self._sequences and (oldest := self._sequences[0]).overtaken < MAX_OVERTAKEN:
            for sequence in self._by_size:
                budget -= sequence.prefill_tokens
                if budget < 0 or sequence.priority > oldest.priority:
                    break
                chosen.append(sequence)
        return chosen

    def candidates(self, first: list[Sequence]) -> Iterator[Sequence]:
        """`first`, and then the others in the order of admission. They are only sorted if they are needed."""
        yield from first
        others = (sequence for sequence in self.oldest if sequence not in first)
        yield from sorted(others, key=self._admission_key)

    def take(self, sequence: Sequence) -> None:
        if sequence is not self._sequences[0]:
            self._sequences[0].overtaken += 1
        self.discard(sequence)

    def _admission_key(self, sequence: Sequence) -> tuple[int, bool, int]:
        return sequence.priority, sequence.overtaken < MAX_OVERTAKEN, -self._cached_tokens(sequence)

    def _cached_tokens(self, sequence: Sequence) -> int:
        return self._cache.match(sequence.namespace, sequence.keys, sequence.wanted_from).length
