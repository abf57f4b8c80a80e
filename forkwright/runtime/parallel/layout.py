"""Which layers, heads and feed-forward units each rank holds."""

from dataclasses import dataclass, replace
from itertools import count
from math import inf

from forkwright.protocol.errors import InputError
from forkwright.runtime.models.architecture import Architecture

_BLOCK = 64
"""Weights are rounded in blocks of inputs up to this long. A cut between blocks changes no rounding."""


@dataclass(frozen=True)
class Shard:
    layers: range
    heads: range
    kv_heads: range
    units: range
    """Of the feed-forward network's inner layer."""
    expert_units: range
    """Of every expert's, if there are experts."""
    has_vocabulary: bool

    def of(self, whole: Architecture) -> Architecture:
        """The share as a small model in its own right. Without the vocabulary, it has one blank token."""
        attention = [whole.attention[layer] for layer in self.layers]
        mixed = frozenset(index for index, layer in enumerate(self.layers) if whole.mixture_at(layer))
        return replace(
            whole,
            vocabulary_size=whole.vocabulary_size if self.has_vocabulary else 1,
            feed_forward_size=len(self.units),
            cache=replace(whole.cache, layers=len(self.layers), kv_heads=len(self.kv_heads)),
            attention=tuple(
                replace(each, layer=layer, heads=len(self.heads)) for layer, each in enumerate(attention)
            ),
            mixture=whole.mixture and replace(whole.mixture, layers=mixed),
        )


@dataclass(frozen=True)
class ParallelLayout:
    """The ranks stand in a ring of teams, each of which divides the same layers among its `tensor` members.

    Rank 0 embeds the tokens for the second team, and its own team has the last layers. So the vocabulary, the
    masks and the logits never leave it. To make up for that, it gets the smaller part of any uneven split.
    """

    tensor: int
    pipeline: int

    @property
    def size(self) -> int:
        return self.tensor * self.pipeline

    def team(self, number: int) -> range:
        first = number % self.pipeline * self.tensor
        return range(first, first + self.tensor)

    def relay(self, number: int) -> list[int]:
        """A team's first rank, and then the ranks that it hands its rows to."""
        source = self.team(number)[0]
        return [source, *(rank for rank in self.team(number + 1) if rank != source)]

    def check(self, model: Architecture) -> None:
        units = min(model.feed_forward_size, model.mixture.expert_size if model.mixture else inf)
        for option, ranks, most, things in (
            ("tensor_parallel", self.tensor, model.attention[0].heads, "query heads"),
            ("tensor_parallel", self.tensor, units, "feed-forward units"),
            ("pipeline_parallel", self.pipeline, model.cache.layers, "layers"),
        ):
            if ranks > most:
                raise InputError(f"{option}={ranks} is more than the model's {most} {things}")

    def share(self, model: Architecture, rank: int) -> Shard:
        team, member = divmod(rank, self.tensor)
        # Counted from the end, so that the last stage is the short one.
        back = _part(model.cache.layers, self.pipeline, -team % self.pipeline)
        layers = range(model.cache.layers - back.stop, model.cache.layers - back.start)
        units = self._units(model.feed_forward_size, member)
        expert_units = self._units(model.mixture.expert_size, member) if model.mixture else range(0)
        return Shard(layers, *self._heads(model, member), units, expert_units, rank == 0)

    def _heads(self, model: Architecture, member: int) -> tuple[range, range]:
        kv_count = model.cache.kv_heads
        group = model.attention[0].heads // kv_count
        if self.tensor <= kv_count:
            kv_heads = _part(kv_count, self.tensor, member)
            return range(kv_heads.start * group, kv_heads.stop * group), kv_heads
        # Several ranks hold copies of one KV head, and divide its query heads.
        kv_head = next(head for head in count() if member in _part(self.tensor, kv_count, head))
        holders = _part(self.tensor, kv_count, kv_head)
        own = _part(group, len(holders), holders.index(member))
        return range(kv_head * group + own.start, kv_head * group + own.stop), range(kv_head, kv_head + 1)

    def _units(self, size: int, member: int) -> range:
        block = _BLOCK if size >= _BLOCK * self.tensor else 1
        blocks = _part(-(-size // block), self.tensor, member)
        return range(blocks.start * block, min(blocks.stop * block, size))


def _part(length: int, parts: int, number: int) -> range:
    return range(length * number // parts, length * (number + 1) // parts)
