"""Which heads and feed-forward units one rank of a tensor-parallel group holds."""

from dataclasses import dataclass
from itertools import count

from forkwright.protocol.errors import InputError

_BLOCK = 64
"""Weights are quantized in groups of up to this many inputs. Splitting between groups changes no value."""


@dataclass(frozen=True)
class TensorSplit:
    ranks: int
    rank: int

    def part(self, total: int, things: str) -> range:
        self._check(total, things)
        return split_evenly(total, self.ranks, self.rank)

    def units(self, size: int, things: str = "feed-forward units") -> range:
        """The rank's slice of an intermediate dimension."""
        block = _BLOCK if size >= _BLOCK * self.ranks else 1
        blocks = self.part(-(-size // block), things)
        return range(blocks.start * block, min(blocks.stop * block, size))

    def heads(self, head_count: int, kv_count: int) -> tuple[range, range]:
        """The rank's query heads and KV heads."""
        self._check(head_count, "query heads")
        per_kv_head = head_count // kv_count
        if self.ranks <= kv_count:
            kv_heads = self.part(kv_count, "KV heads")
            return range(kv_heads.start * per_kv_head, kv_heads.stop * per_kv_head), kv_heads
        # With more ranks than KV heads, each KV head is replicated, and its query heads are split.
        kv_head = next(head for head in count() if self.rank in split_evenly(self.ranks, kv_count, head))
        replicas = split_evenly(self.ranks, kv_count, kv_head)
        heads = split_evenly(per_kv_head, len(replicas), replicas.index(self.rank))
        first = kv_head * per_kv_head
        return range(first + heads.start, first + heads.stop), range(kv_head, kv_head + 1)

    def _check(self, total: int, things: str) -> None:
        if self.ranks > total:
            raise InputError(f"tensor_parallel={self.ranks} is more than the model's {total} {things}")


def split_evenly(length: int, parts: int, index: int) -> range:
    """Part `index` of `range(length)`, split as evenly as possible. The first part is never the longer."""
    return range(length * index // parts, length * (index + 1) // parts)
