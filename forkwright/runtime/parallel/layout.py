"""Which layers, heads and feed-forward units each rank holds."""

from dataclasses import dataclass, replace
from itertools import count
from math import inf

from forkwright.protocol.errors import InputError
from forkwright.runtime.models.architecture import Architecture

_BLOCK = 64
"""Weights are quantized in groups of up to this many inputs. Splitting between groups changes no value."""


@dataclass(frozen=True)
class Shard:
    layers: range
    heads: range
    kv_heads: range
    units: range
    """The slice of the MLP's intermediate dimension."""
    expert_units: range
    """The slice of every expert's intermediate dimension, if there are experts."""
    has_vocabulary: bool

    def architecture(self, full: Architecture) -> Architecture:
        """Describe the shard as a smaller model. Without the vocabulary, it has one placeholder token."""
        attention = [full.attention[layer] for layer in self.layers]
        moe_layers = frozenset(index for index, layer in enumerate(self.layers) if full.mixture_at(layer))
        return replace(
            full,
            vocabulary_size=full.vocabulary_size if self.has_vocabulary else 1,
            feed_forward_size=len(self.units),
            cache=replace(full.cache, layers=len(self.layers), kv_heads=len(self.kv_heads)),
            attention=tuple(
                replace(each, layer=layer, heads=len(self.heads)) for layer, each in enumerate(attention)
            ),
            mixture=full.mixture and replace(full.mixture, layers=moe_layers),
        )


@dataclass(frozen=True)
class ParallelLayout:
    """`pipeline` stages, each run by a tensor-parallel group of `tensor` consecutive ranks.

    The stages form a ring: rank 0 embeds the tokens for the first stage, and its own group runs the last. So
    only rank 0 has the vocabulary, masks and logits. In return it gets the smaller part of uneven splits.
    """

    tensor: int
    pipeline: int

    @property
    def size(self) -> int:
        return self.tensor * self.pipeline

    def tensor_group(self, group: int) -> range:
        """The ranks of one pipeline stage. Group 0 runs the last stage, and group 1 the first."""
        first = group % self.pipeline * self.tensor
        return range(first, first + self.tensor)

    def broadcast_ranks(self, group: int) -> list[int]:
        """The ranks in the broadcast from `group` to the next stage: the source, then the receivers."""
        source = self.tensor_group(group)[0]
        return [source, *(rank for rank in self.tensor_group(group + 1) if rank != source)]

    def check(self, model: Architecture) -> None:
        units = min(model.feed_forward_size, model.mixture.expert_size if model.mixture else inf)
        for option, ranks, limit, things in (
            ("tensor_parallel", self.tensor, model.attention[0].heads, "query heads"),
            ("tensor_parallel", self.tensor, units, "feed-forward units"),
            ("pipeline_parallel", self.pipeline, model.cache.layers, "layers"),
        ):
            if ranks > limit:
                raise InputError(f"{option}={ranks} is more than the model's {limit} {things}")

    def shard(self, model: Architecture, rank: int) -> Shard:
        group, tensor_rank = divmod(rank, self.tensor)
        # Split from the last layer backwards, so that rank 0's stage is the short one.
        from_end = _split(model.cache.layers, self.pipeline, -group % self.pipeline)
        layers = range(model.cache.layers - from_end.stop, model.cache.layers - from_end.start)
        units = self._units(model.feed_forward_size, tensor_rank)
        expert_units = self._units(model.mixture.expert_size, tensor_rank) if model.mixture else range(0)
        return Shard(layers, *self._heads(model, tensor_rank), units, expert_units, rank == 0)

    def _heads(self, model: Architecture, tensor_rank: int) -> tuple[range, range]:
        kv_count = model.cache.kv_heads
        per_kv_head = model.attention[0].heads // kv_count
        if self.tensor <= kv_count:
            kv_heads = _split(kv_count, self.tensor, tensor_rank)
            return range(kv_heads.start * per_kv_head, kv_heads.stop * per_kv_head), kv_heads
        # With more ranks than KV heads, each KV head is replicated, and its query heads are split.
        kv_head = next(head for head in count() if tensor_rank in _split(self.tensor, kv_count, head))
        replicas = _split(self.tensor, kv_count, kv_head)
        heads = _split(per_kv_head, len(replicas), replicas.index(tensor_rank))
        first = kv_head * per_kv_head
        return range(first + heads.start, first + heads.stop), range(kv_head, kv_head + 1)

    def _units(self, size: int, tensor_rank: int) -> range:
        block = _BLOCK if size >= _BLOCK * self.tensor else 1
        blocks = _split(-(-size // block), self.tensor, tensor_rank)
        return range(blocks.start * block, min(blocks.stop * block, size))


def _split(length: int, parts: int, index: int) -> range:
    """Part `index` of `range(length)`, split as evenly as possible. The first part is never the longer."""
    return range(length * index // parts, length * (index + 1) // parts)
