"""Gives a GGUF file's tensors the names and layouts that transformers uses."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import torch

from forkwright.hub.gguf import TensorEntry, read_header
from forkwright.kernels.projection import Projection
from forkwright.kernels.quantization import Weight, dense
from forkwright.protocol.errors import ModelError
from forkwright.runtime.models.architecture import Architecture
from forkwright.runtime.models.gguf.families import GGUF_FAMILIES, GgufFamily
from forkwright.runtime.models.gguf.layouts import restore_mixer
from forkwright.runtime.models.gguf.metadata import Metadata
from forkwright.runtime.models.gguf.parts import Part, split
from forkwright.runtime.models.gguf.rope import ROPE_TENSORS
from forkwright.runtime.models.layers.block import MixerSpec
from forkwright.runtime.models.weights import Stored

_NAME = re.compile(r"(?:blk\.(\d+)\.)?(.*?)(\.weight|\.bias|\.scale|)", re.DOTALL)

# These quantize activations and the cache, and only weights are quantized here.
_UNUSED_SCALES = (".input_scale", ".k_scale", ".v_scale")


@dataclass(frozen=True)
class Gguf:
    architecture: Architecture

    def index(self, files: Sequence[Path]) -> dict[str, Stored]:
        metadata = Metadata(read_header(files))
        family, found = GGUF_FAMILIES[metadata.architecture], defaultdict(list)
        for layer, whole in _tensors(metadata, family.tensor_names):
            for part in split(whole, self._mixers.get(layer)):
                found[layer, _rename(layer, part, family.tensor_names)].append(part)
        return {
            name: Stored(
                partial(self._read, family, layer, name, parts), sum(part.entry.size for part in parts)
            )
            for (layer, name), parts in found.items()
        }

    @cached_property
    def _mixers(self) -> dict[int | None, MixerSpec]:
        blocks = self.architecture.blocks
        return {block.layer: block.sublayer for block in blocks if isinstance(block.sublayer, MixerSpec)}

    def _read(self, family: GgufFamily, layer: int | None, name: str, parts: Sequence[Part]) -> Weight:
        weight, mixer = _join(name, parts), self._mixers.get(layer)
        offset = self.architecture.family.norm_offset
        if offset and name.endswith("norm.weight") and not name.endswith("linear_attn.norm.weight"):
            return dense(weight).float() - offset
        if name.endswith("shared_expert_gate.weight"):
            return dense(weight).view(1, -1)  # llama-quantize drops a leading dimension of 1.
        if mixer and name.startswith(prefix := f"model.{mixer.name}."):
            return restore_mixer(mixer, name.removeprefix(prefix), weight, family.interleaves_rope)
        return weight


def _tensors(metadata: Metadata, names: Mapping[str, str]) -> Iterator[tuple[int | None, Part]]:
    """The tensors to load, each with its layer."""
    tensors, predictors = dict(metadata.tensors), range(metadata.layers, metadata["block_count"])
    scales = _take_nvfp4_scales(tensors, names)
    for name, entry in tensors.items():
        found = _NAME.fullmatch(name)
        assert found
        layer = int(found[1]) if found[1] else None
        if layer not in predictors and name not in ROPE_TENSORS and not name.endswith(_UNUSED_SCALES):
            yield layer, Part(found[2], found[3], entry, scales.get(name))


def _take_nvfp4_scales(tensors: dict[str, TensorEntry], names: Mapping[str, str]) -> dict[str, TensorEntry]:
    """Remove the scale of each NVFP4 weight, unless the family reads it by name, and key it by its weight."""
    scales = {}
    for name, entry in list(tensors.items()):
        scale = f"{name.removesuffix('.weight')}.scale"
        if entry.kind.name == "NVFP4" and scale in tensors and scale.split(".", 2)[-1] not in names:
            scales[name] = tensors.pop(scale)
            if scales[name].shape != (entry.shape[:-2] or (1,)):
                raise ModelError(f"Tensor {scale!r} should have one value for each matrix of {name!r}")
    return scales


def _rename(layer: int | None, part: Part, names: Mapping[str, str]) -> str:
    """A tensor that the family does not have keeps its name, and is refused when loading ends."""
    stored = part.module + part.suffix
    if stored not in names and part.module not in names:
        return stored if layer is None else f"blk.{layer}.{stored}"
    name = (names.get(stored) or names[part.module] + part.suffix).format(part.expert)
    return name if layer is None else f"model.layers.{layer}.{name}"


def _join(name: str, parts: Sequence[Part]) -> Weight:
    """Read a tensor. If it is in two parts, they are a gate and an up projection that the converter split."""
    if len(parts) == 1:
        return parts[0].read()
    gate, up, *more = sorted(parts, key=lambda part: part.module)
    if more or gate.entry.shape != up.entry.shape:
        raise ModelError(f"The file's parts of tensor {name!r} do not fit together")
    if name.endswith("gate_up_proj_bias"):
        return torch.stack([dense(gate.read()), dense(up.read())], dim=-1).flatten(1)
    return Projection.stack(Projection(gate.read()), Projection(up.read())).weight
