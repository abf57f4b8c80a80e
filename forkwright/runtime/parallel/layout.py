"""Which pipeline stage and which part of it each rank runs."""

from dataclasses import dataclass

from forkwright.protocol.errors import InputError
from forkwright.runtime.models.architecture import Architecture
from forkwright.runtime.parallel.shard import Shard
from forkwright.runtime.parallel.tensor_split import TensorSplit, split_evenly


@dataclass(frozen=True)
class ParallelLayout:
    """`pipeline` stages, each run by consecutive ranks: `sequence` copies of a group of `tensor` ranks.

    Rank 0's stage is the last, so that only it has masks and logits. In return it gets the smaller part of
    uneven splits. The next ranks run the first stage.
    """

    tensor: int
    pipeline: int
    sequence: int = 1

    @property
    def size(self) -> int:
        return self.pipeline * self._stage_size

    def tensor_group(self, rank: int) -> range:
        """The ranks that hold the slices of the same layers."""
        first = rank - rank % self.tensor
        return range(first, first + self.tensor)

    def sequence_group(self, rank: int) -> range:
        """The ranks that hold the same weights, and different pages."""
        stage = self._stage_ranks(rank // self._stage_size)
        return stage[rank % self.tensor :: self.tensor]

    def broadcasts(self) -> list[list[int]]:
        """For each stage, the source of its input and then the receivers. The first gets embeddings."""
        sources = [self._stage_ranks(max(group, 1))[0] for group in range(self.pipeline)]
        return [
            [source, *(rank for rank in self._stage_ranks(group) if rank != source)]
            for group, source in enumerate(sources, 1)
        ]

    def check(self, model: Architecture) -> None:
        if self.pipeline > model.layer_count:
            raise InputError(
                f"pipeline_parallel={self.pipeline} is more than the model's {model.layer_count} layers"
            )
        if self.pipeline > 1 and not all(attention.stores for attention in model.attention):
            raise InputError("pipeline_parallel cannot split a model whose layers share keys and values")
        for group in range(self.pipeline):
            self.shard(model, group * self._stage_size)

    def shard(self, model: Architecture, rank: int) -> Shard:
        group, count = rank // self._stage_size, model.layer_count
        # Split from the last layer backwards, so that rank 0's stage is the short one.
        from_end = split_evenly(count, self.pipeline, -group % self.pipeline)
        layers = range(count - from_end.stop, count - from_end.start)
        has_vocabulary = rank in (0, self._stage_ranks(1)[0])
        return Shard(model, layers, TensorSplit(self.tensor, rank % self.tensor), has_vocabulary)

    @property
    def _stage_size(self) -> int:
        return self.tensor * self.sequence

    def _stage_ranks(self, group: int) -> range:
        """Group 0 runs the last stage, and group 1 the first."""
        first = group % self.pipeline * self._stage_size
        return range(first, first + self._stage_size)
