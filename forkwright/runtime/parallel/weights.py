"""A checkpoint's tensors, sliced to one shard. Files are memory-mapped, so the rest is never copied."""

from collections.abc import Callable, Iterator

from torch import Tensor

from forkwright.kernels.projection import Projection
from forkwright.kernels.quantization import Weight
from forkwright.runtime.models.decoder import find_text_model
from forkwright.runtime.models.weights import Weights
from forkwright.runtime.parallel.shard import Shard


class RowParallelProjection(Projection):
    """A slice of a projection's inputs. Its outputs are partial sums, which must be all-reduced."""


class ShardedWeights:
    """`Weights` with the shapes of `Shard.architecture`. `ShardedKernels` slices experts."""

    def __init__(self, weights: Weights, shard: Shard, check: Callable[[], None]) -> None:
        """`check` is called for each tensor, and stops the load by raising if another rank has failed."""
        self._check = check
        self._weights = weights
        self._shard = shard
        root, head = find_text_model(shard.full, weights)
        self._prefix, self._tables = f"{root}.", (f"{root}.{shard.full.family.embeddings}", head)
        for layer in set(range(shard.full.layer_count)).difference(shard.layers):
            weights.skip(f"{root}.layers.{layer}.")

    def __contains__(self, name: str) -> bool:
        return name in self._weights

    def skip(self, prefix: str) -> None:
        self._weights.skip(prefix)

    def take(self, name: str, *shape: int) -> Tensor:
        self._check()
        if (mask := self._shard.outputs.get(name.removeprefix(self._prefix))) is not None:
            return self._weights.take(name, len(mask), *shape[1:])[mask]
        return self._weights.take(name, *shape)

    def stack(self, name: str, count: int, outputs: int, inputs: int) -> Iterator[Weight]:
        self._check()
        return self._weights.stack(name, count, outputs, inputs)

    def projection(self, name: str, outputs: int, inputs: int, bias: bool) -> Projection:
        self._check()
        module = name.removeprefix(self._prefix)
        if name in self._tables:
            table = self._weights.projection(name, self._shard.full.vocabulary_size, inputs, bias)
            return table.take_outputs(slice(outputs))
        if (mask := self._shard.outputs.get(module)) is not None:
            return self._weights.projection(name, len(mask), inputs, bias).take_outputs(mask)
        if (mask := self._shard.inputs.get(module)) is not None:
            first = int(mask.nonzero()[0])
            full = self._weights.projection(name, outputs, len(mask), bias)
            sliced = full.take_inputs(slice(first, first + inputs))
            return RowParallelProjection(sliced.weight, sliced.bias)
        return self._weights.projection(name, outputs, inputs, bias)
