"""Which lines of each of the model's matrices belong to a share."""

import re
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from forkwright.kernels.interface import LoraWeights
from forkwright.runtime.models.architecture import Architecture
from forkwright.runtime.parallel.layout import Shard

LAYER_NUMBER = re.compile(r"(?<=\blayers\.)\d+")

_ROLE = re.compile(r"\.(?:self_attn|mlp)\.(\w+)_proj$")


class ShardSlicer:
    """A block's first matrices are cut by outputs, and its last by the inputs that those become."""

    def __init__(self, whole: Architecture, share: Shard) -> None:
        self.whole = whole
        self.layers = share.layers
        size = whole.cache.head_size
        queries = _mask(share.heads, whole.attention[0].heads, size)
        keys = _mask(share.kv_heads, whole.cache.kv_heads, size)
        units = _mask(share.units, whole.feed_forward_size)
        self._outputs = {"q": queries, "k": keys, "v": keys, "qkv": torch.cat([queries, keys, keys])}
        self._outputs |= {"gate": units, "up": units, "gate_up": torch.cat([units, units])}
        self._inputs = {"o": queries, "down": units}

    def outputs(self, module: str) -> Tensor | None:
        """A mask of the share's outputs, if the module is cut that way."""
        return self._outputs.get(_role(module))

    def inputs(self, module: str) -> Tensor | None:
        return self._inputs.get(_role(module))

    def updates(self, updates: Mapping[str, LoraWeights]) -> Iterator[tuple[str, LoraWeights]]:
        """The share of an adapter, under the share's own numbers for its layers."""
        for module, (down, up) in updates.items():
            layer, outputs = int(LAYER_NUMBER.findall(module)[0]), self.outputs(module)
            if layer in self.layers:
                own = (
                    LoraWeights(down[:, self.inputs(module)], up)
                    if outputs is None
                    else LoraWeights(down, up[outputs])
                )
                yield LAYER_NUMBER.sub(str(self.layers.index(layer)), module), own


def _role(module: str) -> str:
    found = _ROLE.search(module)
    return found[1] if found else ""


def _mask(own: range, count: int, size: int = 1) -> Tensor:
    """Marks a share of `count` things that are each `size` long."""
    mask = torch.zeros(count * size, dtype=torch.bool)
    mask[own.start * size : own.stop * size] = True
    return mask
