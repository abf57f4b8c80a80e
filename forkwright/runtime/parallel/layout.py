"""Which pipeline stage and which part of it each rank runs."""

from dataclasses import dataclass

from forkwright.protocol.errors import InputError
from forkwright.runtime.models.architecture import Architecture
from forkwright.runtime.parallel.shard import Shard
from forkwright.runtime.parallel.tensor_split import TensorSplit, split_evenly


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
        if self.pipeline > model.layer_count:
            raise InputError(
                f"pipeline_parallel={self.pipeline} is more than the model's {model.layer_count} layers"
            )
        if self.pipeline > 1 and not all(attention.stores for attention in model.attention):
            raise InputError("pipeline_parallel cannot split a model whose layers share keys and values")
        for group in range(self.pipeline):
            self.shard(model, group * self.tensor)

    def shard(self, model: Architecture, rank: int) -> Shard:
        (group, tensor_rank), count = divmod(rank, self.tensor), model.layer_count
        # Split from the last layer backwards, so that rank 0's stage is the short one.
        from_end = split_evenly(count, self.pipeline, -group % self.pipeline)
        layers = range(count - from_end.stop, count - from_end.start)
        return Shard(model, layers, TensorSplit(self.tensor, tensor_rank), has_vocabulary=rank == 0)
