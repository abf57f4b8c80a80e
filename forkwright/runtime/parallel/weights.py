"""A checkpoint's tensors, cut to one rank's share. Files are mapped, so what is cut away is never copied."""

import re

import torch
from torch import Tensor

from forkwright.kernels.projection import Projection
from forkwright.runtime.models.architecture import Architecture
from forkwright.runtime.models.modules import find_text_model
from forkwright.runtime.models.weights import Weights
from forkwright.runtime.parallel.layout import Share

_LAYER = re.compile(r"(?<=\.layers\.)\d+")
_DIVIDED = re.compile(r"\.(?:self_attn|mlp)\.(\w+)_proj$")
_TABLES = ("embed_tokens", "lm_head")


class Summand(Projection):
    """Some inputs of a projection. The whole's result is the sum of the team's."""


class ShardedWeights:
    """Answers to the names and shapes of `share.of(whole)`. Experts come whole, for the kernels to cut."""

    def __init__(self, weights: Weights, whole: Architecture, share: Share) -> None:
        self._weights = weights
        self._vocabulary_size = whole.vocabulary_size
        self._layers = share.layers
        size = whole.cache.head_size
        queries = _mask(share.heads, whole.attention[0].heads, size)
        keys = _mask(share.kv_heads, whole.cache.kv_heads, size)
        units = _mask(share.units, whole.feed_forward_size)
        self._own_outputs = {
            "q": queries,
            "k": keys,
            "v": keys,
            "qkv": torch.cat([queries, keys, keys]),
            "gate": units,
            "up": units,
            "gate_up": torch.cat([units, units]),
        }
        self._own_inputs = {"o": queries, "down": units}
        root, _ = find_text_model(whole, weights)
        for layer in set(range(whole.cache.layers)).difference(share.layers):
            weights.skip(f"{root}.layers.{layer}.")

    def __contains__(self, name: str) -> bool:
        return self._stored(name) in self._weights

    def skip(self, prefix: str) -> None:
        self._weights.skip(self._stored(prefix))

    def take(self, name: str, *shape: int) -> Tensor:
        return self._weights.take(self._stored(name), *shape)

    def projection(self, name: str, outputs: int, inputs: int, bias: bool) -> Projection:
        if name.endswith(_TABLES):
            return self._weights.projection(name, self._vocabulary_size, inputs, bias).take_outputs(
                slice(outputs)
            )
        stored, role = self._stored(name), (found := _DIVIDED.search(name)) and found[1]
        if role in self._own_outputs:
            own = self._own_outputs[role]
            return self._weights.projection(stored, len(own), inputs, bias).take_outputs(own)
        if role in self._own_inputs:
            own = self._own_inputs[role]
            first = int(own.nonzero()[0])
            whole = self._weights.projection(stored, outputs, len(own), bias)
            part = whole.take_inputs(slice(first, first + inputs))
            return Summand(part.weight, part.bias)
        return self._weights.projection(stored, outputs, inputs, bias)

    def _stored(self, name: str) -> str:
        return _LAYER.sub(lambda number: str(self._layers[int(number[0])]), name)


def _mask(own: range, count: int, size: int = 1) -> Tensor:
    """Marks a share of `count` things that are each `size` long."""
    mask = torch.zeros(count * size, dtype=torch.bool)
    mask[own.start * size : own.stop * size] = True
    return mask
