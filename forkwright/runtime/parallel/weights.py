"""A checkpoint's tensors, cut to one rank's share. Files are mapped, so what is cut away is never copied."""

import re

from torch import Tensor

from forkwright.kernels.projection import Projection
from forkwright.protocol.errors import ModelError
from forkwright.runtime.models.architecture import Architecture
from forkwright.runtime.models.weights import Weights
from forkwright.runtime.parallel.layout import Share

_LAYER = re.compile(r"(?<=^model\.layers\.)\d+")
_TABLES = ("model.embed_tokens.weight", "lm_head.weight")


class Summand(Projection):
    """Some inputs of a projection. The whole's result is the sum of the team's."""


class ShardedWeights:
    """Answers to the names and shapes of `share.of(whole)`."""

    def __init__(self, weights: Weights, whole: Architecture, share: Share) -> None:
        self._weights = weights
        self._whole = whole
        self._layers = share.layers
        size = whole.cache.head_size
        queries = _cut(share.heads, whole.attention[0].heads, size)
        keys = _cut(share.kv_heads, whole.cache.kv_heads, size)
        units = _cut(share.units, whole.feed_forward_size)
        self._output_cuts = {
            "q_proj": queries,
            "k_proj": keys,
            "v_proj": keys,
            "gate_proj": units,
            "up_proj": units,
        }
        self._input_cuts = {"o_proj": queries, "down_proj": units}
        for layer in set(range(whole.cache.layers)).difference(share.layers):
            weights.skip(f"model.layers.{layer}.")

    def __contains__(self, name: str) -> bool:
        return self._stored(name) in self._weights

    def take(self, name: str, *shape: int) -> Tensor:
        if name in _TABLES:
            return self._weights.take(name, self._whole.vocabulary_size, *shape[1:])[: shape[0]]
        return self._weights.take(self._stored(name), *shape)

    def projection(self, name: str, outputs: int, inputs: int, bias: bool) -> Projection:
        stored, role = self._stored(name), name.rpartition(".")[2]
        if role in self._output_cuts:
            own, outputs = self._output_cuts[role]
            return self._weights.projection(stored, outputs, inputs, bias).take_outputs(own)
        if role in self._input_cuts:
            own, inputs = self._input_cuts[role]
            part = self._weights.projection(stored, outputs, inputs, bias).take_inputs(own)
            return Summand(part.weight, part.bias)
        raise ModelError(f"{stored} cannot be divided among ranks")

    def _stored(self, name: str) -> str:
        return _LAYER.sub(lambda number: str(self._layers[int(number[0])]), name)


def _cut(own: range, count: int, size: int = 1) -> tuple[slice, int]:
    """A share of `count` things of one size, and the length of them all."""
    return slice(own.start * size, own.stop * size), count * size
