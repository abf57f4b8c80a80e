"""A checkpoint's tensors, sliced to one shard. Files are memory-mapped, so the rest is never copied."""

from collections.abc import Callable

from torch import Tensor

from forkwright.kernels.projection import Projection
from forkwright.runtime.models.modules import find_text_model
from forkwright.runtime.models.weights import Weights
from forkwright.runtime.parallel.slicer import LAYER_NUMBER, ShardSlicer

_TABLES = ("embed_tokens", "lm_head")


class RowParallelProjection(Projection):
    """A slice of a projection's inputs. Its outputs are partial sums, which must be all-reduced."""


class ShardedWeights:
    """`Weights` with the names and shapes of `Shard.architecture`. `ShardedKernels` slices experts."""

    def __init__(self, weights: Weights, slicer: ShardSlicer, check: Callable[[], None]) -> None:
        """`check` is called for each tensor, and stops the load by raising if another rank has failed."""
        self._check = check
        self._weights = weights
        self._slicer = slicer
        root, _ = find_text_model(slicer.full, weights)
        for layer in set(range(slicer.full.cache.layers)).difference(slicer.layers):
            weights.skip(f"{root}.layers.{layer}.")

    def __contains__(self, name: str) -> bool:
        return self._checkpoint_name(name) in self._weights

    def skip(self, prefix: str) -> None:
        self._weights.skip(self._checkpoint_name(prefix))

    def take(self, name: str, *shape: int) -> Tensor:
        return self._weights.take(self._checkpoint_name(name), *shape)

    def projection(self, name: str, outputs: int, inputs: int, bias: bool) -> Projection:
        stored = self._checkpoint_name(name)
        if name.endswith(_TABLES):
            table = self._weights.projection(stored, self._slicer.full.vocabulary_size, inputs, bias)
            return table.take_outputs(slice(outputs))
        if (mask := self._slicer.outputs(name)) is not None:
            return self._weights.projection(stored, len(mask), inputs, bias).take_outputs(mask)
        if (mask := self._slicer.inputs(name)) is not None:
            first = int(mask.nonzero()[0])
            full = self._weights.projection(stored, outputs, len(mask), bias)
            sliced = full.take_inputs(slice(first, first + inputs))
            return RowParallelProjection(sliced.weight, sliced.bias)
        return self._weights.projection(stored, outputs, inputs, bias)

    def _checkpoint_name(self, name: str) -> str:
        self._check()
        return LAYER_NUMBER.sub(lambda number: str(self._slicer.layers[int(number[0])]), name)
