"""One rank's part of a model: a smaller architecture, and which slice of each tensor belongs to it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from msgspec import structs
from torch import Tensor

from forkwright.kernels.layer_weights import LoraWeights
from forkwright.protocol.errors import InputError
from forkwright.runtime.models.architecture import Architecture
from forkwright.runtime.models.layers.attention import AttentionSpec
from forkwright.runtime.models.layers.block import AnySublayerSpec
from forkwright.runtime.models.layers.layer_embedding import LayerEmbeddingSpec
from forkwright.runtime.models.layers.mixture import MixtureSpec
from forkwright.runtime.models.layers.mlp import MlpSpec
from forkwright.runtime.models.layers.scan import ScanSpec
from forkwright.runtime.models.layers.short_convolution import ShortConvolutionSpec
from forkwright.runtime.parallel.tensor_split import TensorSplit


class Shard:
    """A sublayer's input projections are column-parallel (split by outputs), and its last is row-parallel."""

    def __init__(self, full: Architecture, layers: range, split: TensorSplit, has_vocabulary: bool) -> None:
        """Raises if the model cannot be split so. A shard without the vocabulary has one dummy token."""
        self.full = full
        self.layers = layers
        self.split = split
        self.outputs: dict[str, Tensor] = {}
        """By name, a mask of the shard's outputs in a linear layer, or of its rows in another tensor."""
        self.inputs: dict[str, Tensor] = {}
        """By name, a mask of the shard's inputs in a linear layer."""
        blocks = [
            replace(block, sublayer=self._cut(block.sublayer))
            for block in full.blocks
            if block.layer in layers
        ]
        vocabulary_size = full.vocabulary_size if has_vocabulary else 1
        self.architecture = replace(full, vocabulary_size=vocabulary_size).with_blocks(blocks)

    def slice_adapter(self, loras: Mapping[str, LoraWeights]) -> Iterator[tuple[str, LoraWeights]]:
        """A column-parallel module splits B, and a row-parallel one splits A.

        The latter's all-reduce sums the LoRA term along with the rest, so adapters need no collectives.
        """
        for name, (lora_a, lora_b) in loras.items():
            inputs, outputs = self.inputs.get(name, slice(None)), self.outputs.get(name, slice(None))
            yield name, LoraWeights(lora_a[:, inputs], lora_b[outputs])

    def _cut(self, spec: AnySublayerSpec) -> AnySublayerSpec:
        match spec:
            case AttentionSpec():
                return self._cut_attention(spec)
            case ScanSpec():
                return self._cut_scan(spec)
            case ShortConvolutionSpec():
                return self._cut_convolution(spec)
            case MlpSpec():
                return self._cut_mlp(spec)
            case MixtureSpec():
                self.split.units(spec.experts.size)  # Only a check: `ShardedKernels` slices the experts.
                return structs.replace(spec, shared=spec.shared and self._cut_mlp(spec.shared))
            case LayerEmbeddingSpec():
                raise InputError(
                    "A model with per-layer embeddings cannot be split: only rank 0 has the tokens"
                )

    def _cut_attention(self, spec: AttentionSpec) -> AttentionSpec:
        total, size = spec.attention.heads, spec.head_size
        heads, kv_heads = self.split.heads(total, spec.kv_heads)
        queries = _mask(heads, total, 2 * size if spec.style.is_gated else size)
        keys = _mask(kv_heads, spec.kv_heads, size)
        masks = {"q": queries, "k": keys, "v": keys, "qkv": torch.cat([queries, keys, keys])}
        self._cut_linears(spec, [masks[letter] for letter in spec.input_sizes], _mask(heads, total, size))
        self.outputs[f"{spec.name}.sinks"] = _mask(heads, total)
        return structs.replace(
            spec, attention=replace(spec.attention, heads=len(heads)), kv_heads=len(kv_heads)
        )

    def _cut_scan(self, spec: ScanSpec) -> ScanSpec:
        """A key head goes with its value heads, since Mamba-2's norm spans them."""
        scan = spec.scan
        kept = self.split.part(scan.key_heads, "groups of recurrent heads")
        sizes = scan.group, scan.key_size, scan.group * scan.value_size
        heads, keys, values = (_mask(kept, scan.key_heads, size) for size in sizes)
        tensors = dict.fromkeys(("A_log", "dt_bias", "D"), heads)
        if scan.is_delta_rule:
            channels = torch.cat([keys, keys, values])
            self._cut_linears(spec, [values, channels, heads, heads], values)
        else:
            channels, tensors["norm.weight"] = torch.cat([values, keys, keys]), values
            self._cut_linears(spec, [torch.cat([values, channels, heads])], values)
        tensors |= {"conv1d.weight": channels, "conv1d.bias": channels}
        self.outputs |= {f"{spec.name}.{name}": mask for name, mask in tensors.items()}
        return structs.replace(
            spec, scan=replace(scan, key_heads=len(kept), value_heads=len(kept) * scan.group)
        )

    def _cut_convolution(self, spec: ShortConvolutionSpec) -> ShortConvolutionSpec:
        kept = self.split.units(spec.channels, "convolution channels")
        channels = _mask(kept, spec.channels)
        self._cut_linears(spec, [channels.repeat(3)], channels)
        self.outputs |= {f"{spec.name}.conv.{name}": channels for name in ("weight", "bias")}
        return structs.replace(spec, channels=len(kept))

    def _cut_mlp(self, spec: MlpSpec) -> MlpSpec:
        kept = self.split.units(spec.size)
        units = _mask(kept, spec.size)
        self._cut_linears(
            spec, [units.repeat(each.outputs // spec.size) for each in spec.linears[:-1]], units
        )
        return structs.replace(spec, size=len(kept))

    def _cut_linears(self, spec: AnySublayerSpec, outputs: list[Tensor], last_inputs: Tensor) -> None:
        *firsts, last = spec.linears
        self.outputs |= {linear.name: mask for linear, mask in zip(firsts, outputs, strict=True)}
        self.inputs[last.name] = last_inputs


def _mask(kept: range, count: int, size: int = 1) -> Tensor:
    """A mask over `count` items of `size` elements each, true for the items in `kept`."""
    mask = torch.zeros(count * size, dtype=torch.bool)
    mask[kept.start * size : kept.stop * size] = True
    return mask
