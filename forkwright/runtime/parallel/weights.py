"""A checkpoint's tensors, cut to one rank's share. Files are mapped, so what is cut away is never copied."""

from collections.abc import Callable

from torch import Tensor

from forkwright.kernels.projection import Projection
from forkwright.runtime.models.modules import find_text_model
from forkwright.runtime.models.weights import Weights
from forkwright.runtime.parallel.slicer import LAYER_NUMBER, ShardSlicer

_TABLES = ("embed_tokens", "lm_head")


class RowParallelProjection(Projection):
    """Some inputs of a projection. The whole's result is the sum of the team's."""


class ShardedWeights:
    """Answers to the names and shapes of `Share.of`'s model. Experts come whole, for the kernels to cut."""

    def __init__(self, weights: Weights, cuts: ShardSlicer, check: Callable[[], None]) -> None:
        """`check` is called for each tensor, and raises if another rank has given up."""
        self._check = check
        self._weights = weights
        self._cuts = cuts
        root, _ = find_text_model(cuts.whole, weights)
        for layer in set(range(cuts.whole.cache.layers)).difference(cuts.layers):
            weights.skip(f"{root}.layers.{layer}.")

    def __contains__(self, name: str) -> bool:
        return self._stored(name) in self._weights

    def skip(self, prefix: str) -> None:
        self._weights.skip(self._stored(prefix))

    def take(self, name: str, *shape: int) -> Tensor:
        return self._weights.take(self._stored(name), *shape)

    def projection(self, name: str, outputs: int, inputs: int, bias: bool) -> Projection:
        stored = self._stored(name)
        if name.endswith(_TABLES):
            table = self._weights.projection(stored, self._cuts.whole.vocabulary_size, inputs, bias)
            return table.take_outputs(slice(outputs))
        if (own := self._cuts.outputs(name)) is not None:
            return self._weights.projection(stored, len(own), inputs, bias).take_outputs(own)
        if (own := self._cuts.inputs(name)) is not None:
            first = int(own.nonzero()[0])
            whole = self._weights.projection(stored, outputs, len(own), bias)
            part = whole.take_inputs(slice(first, first + inputs))
            return RowParallelProjection(part.weight, part.bias)
        return self._weights.projection(stored, outputs, inputs, bias)

    def _stored(self, name: str) -> str:
        self._check()
        return LAYER_NUMBER.sub(lambda number: str(self._cuts.layers[int(number[0])]), name)
