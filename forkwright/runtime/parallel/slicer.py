"""Which inputs or outputs of each weight matrix belong to a shard."""

import re
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from forkwright.kernels.interface import LoraWeights
from forkwright.runtime.models.architecture import Architecture
from forkwright.runtime.parallel.layout import Shard

LAYER_NUMBER = re.compile(r"(?<=\blayers\.)\d+")

_PROJECTION_KIND = re.compile(r"\.(?:self_attn|mlp)\.(\w+)_proj$")


class ShardSlicer:
    """Q, K, V, gate and up are column-parallel (split by outputs). O and down are row-parallel."""

    def __init__(self, full: Architecture, shard: Shard) -> None:
        self.full = full
        self.layers = shard.layers
        size = full.cache.head_size
        queries = _mask(shard.heads, full.attention[0].heads, size)
        keys = _mask(shard.kv_heads, full.cache.kv_heads, size)
        units = _mask(shard.units, full.feed_forward_size)
        self._outputs = {"q": queries, "k": keys, "v": keys, "qkv": torch.cat([queries, keys, keys])}
        self._outputs |= {"gate": units, "up": units, "gate_up": torch.cat([units, units])}
        self._inputs = {"o": queries, "down": units}

    def outputs(self, module: str) -> Tensor | None:
        """A mask of the shard's outputs, if the module is column-parallel."""
        return self._outputs.get(_projection_kind(module))

    def inputs(self, module: str) -> Tensor | None:
        """A mask of the shard's inputs, if the module is row-parallel."""
        return self._inputs.get(_projection_kind(module))

    def slice_adapter(self, loras: Mapping[str, LoraWeights]) -> Iterator[tuple[str, LoraWeights]]:
        """Yield the shard's part of a LoRA adapter, with layers numbered from the shard's first.

        A column-parallel module splits B. A row-parallel one splits A, and its all-reduce sums the LoRA
        term along with the rest, so adapters need no collectives of their own.
        """
        for module, (lora_a, lora_b) in loras.items():
            layer, outputs = int(LAYER_NUMBER.findall(module)[0]), self.outputs(module)
            if layer in self.layers:
                sharded = (
                    LoraWeights(lora_a[:, self.inputs(module)], lora_b)
                    if outputs is None
                    else LoraWeights(lora_a, lora_b[outputs])
                )
                yield LAYER_NUMBER.sub(str(self.layers.index(layer)), module), sharded


def _projection_kind(module: str) -> str:
    found = _PROJECTION_KIND.search(module)
    return found[1] if found else ""


def _mask(kept: range, count: int, size: int = 1) -> Tensor:
    """A mask over `count` items of `size` elements each, true for the items in `kept`."""
    mask = torch.zeros(count * size, dtype=torch.bool)
    mask[kept.start * size : kept.stop * size] = True
    return mask
