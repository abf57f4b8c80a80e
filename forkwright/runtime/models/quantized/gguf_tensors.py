"""Gives a GGUF file's tensors the names and layouts that transformers uses."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from forkwright.hub.gguf import TensorEntry, read_header
from forkwright.kernels.projection import Projection
from forkwright.kernels.quantization import Weight, dense
from forkwright.runtime.models.architecture import Architecture
from forkwright.runtime.models.quantized.gguf_blocks import read_tensor
from forkwright.runtime.models.quantized.gguf_config import GGUF_FAMILIES
from forkwright.runtime.models.quantized.gguf_rope import ROPE_TENSORS
from forkwright.runtime.models.weights import Stored

_NAME = re.compile(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)")

_MODULES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps": "mlp.experts.{}.gate_proj",
    "ffn_up_exps": "mlp.experts.{}.up_proj",
    "ffn_down_exps": "mlp.experts.{}.down_proj",
    "post_ffw_norm": "post_feedforward_layernorm",
}


@dataclass(frozen=True)
class Gguf:
    architecture: Architecture

    def index(self, files: Sequence[Path]) -> dict[str, Stored]:
        header = read_header(files)
        is_reordered = GGUF_FAMILIES[header.metadata["general.architecture"]].interleaves_rope
        return {
            name: Stored(partial(self._read, name, entry, is_reordered), entry.size)
            for stored_name, stacked in header.tensors.items()
            if stored_name not in ROPE_TENSORS
            for name, entry in _each_expert(self._rename(stored_name), stacked)
        }

    def _rename(self, name: str) -> str:
        family, modules = self.architecture.family, dict(_MODULES)
        if family.scales_embeddings:
            modules["ffn_norm"] = "pre_feedforward_layernorm"
        if self.architecture.model_type == "phi3":
            modules["ffn_up"] = "mlp.gate_up_proj"
        found = _NAME.fullmatch(name)
        if not found or found[2] not in modules:
            return name
        layer, module, part = found.groups()
        return f"model.layers.{layer}.{modules[module]}.{part}" if layer else f"{modules[module]}.{part}"

    def _read(self, name: str, entry: TensorEntry, is_reordered: bool) -> Weight:
        weight, size = read_tensor(entry), self.architecture.attention_specs[0].head_size
        if self.architecture.family.norm_offset and name.endswith("norm.weight"):
            return dense(weight).float() - 1
        if is_reordered and (".q_proj." in name or ".k_proj." in name) and entry.shape[0] % size == 0:
            halves = torch.arange(entry.shape[0]).view(-1, size // 2, 2).mT.flatten()
            return Projection(weight).take_outputs(halves).weight
        return weight


def _each_expert(name: str, stacked: TensorEntry) -> Iterator[tuple[str, TensorEntry]]:
    """Split the tensor that holds all of a layer's experts. Any other tensor is yielded unchanged."""
    if "{}" not in name or len(stacked.shape) != 3:
        yield name, stacked
        return
    first = replace(stacked, shape=stacked.shape[1:])
    for expert in range(stacked.shape[0]):
        yield name.format(expert), replace(first, start=first.start + expert * first.size)
