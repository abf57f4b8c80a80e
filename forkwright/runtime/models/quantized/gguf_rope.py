"""Translates a GGUF file's RoPE metadata and tensors into transformers' `rope_parameters`."""

import math
from typing import Any

import torch

from forkwright.hub.gguf import Header
from forkwright.kernels.quantization import dense
from forkwright.protocol.errors import ModelError
from forkwright.runtime.models.quantized.gguf_blocks import read_tensor

Fields = dict[str, Any]

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")

_YARN_FIELDS = {
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
}

ROPE_KEYS = {
    *_YARN_FIELDS,
    "rope.dimension_count",
    "rope.freq_base",
    "rope.scale_linear",
    "rope.scaling.attn_factor",
    "rope.scaling.factor",
    "rope.scaling.original_context_length",
    "rope.scaling.type",
}

_LLAMA_3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


def rope_parameters(header: Header, keys: Fields, head_size: int) -> Fields:
    size = keys.get("rope.dimension_count") or head_size
    original = keys.get("rope.scaling.original_context_length") or keys["context_length"]
    rope = {"rope_theta": keys.get("rope.freq_base") or 10_000.0}
    if size != head_size:
        rope["partial_rotary_factor"] = size / head_size
    if scale := keys.get("rope.scaling.attn_factor"):
        rope["attention_factor"] = scale
    divisors, long, short = (
        dense(read_tensor(header.tensors[name])).tolist() if name in header.tensors else None
        for name in ROPE_TENSORS
    )
    if long or short:
        rope |= {"factor": keys["context_length"] / original, "original_max_position_embeddings": original}
        return rope | {"rope_type": "longrope", "long_factor": long, "short_factor": short}
    if divisors and set(divisors) != {1}:
        return _llama_3_rope(rope, torch.tensor(divisors), size)
    return rope | _scaling(keys, original)


def _scaling(keys: Fields, original: int) -> Fields:
    """As in llama.cpp, a factor without a type is linear, and `attn_factor` multiplies YaRN's own scale."""
    kind = keys.get("rope.scaling.type", "linear")
    factor = keys.get("rope.scaling.factor") or keys.get("rope.scale_linear") or 1
    if kind == "none" or factor == 1:
        return {"rope_type": "default"}
    scaling = {"rope_type": kind, "factor": factor}
    if kind != "yarn":
        return scaling
    if scale := keys.get("rope.scaling.attn_factor"):
        scaling["attention_factor"] = scale * (1 + 0.1 * math.log(factor))
    options = {field: keys[key] for key, field in _YARN_FIELDS.items() if key in keys}
    return scaling | options | {"original_max_position_embeddings": original}


def _llama_3_rope(rope: Fields, divisors: torch.Tensor, size: int) -> Fields:
    """Recover Llama 3's RoPE scaling parameters from the per-frequency divisors that GGUF stores."""
    low, high, original = _LLAMA_3.values()
    factor = float(divisors.max())
    rotations = original / (2 * math.pi * rope["rope_theta"] ** (torch.arange(0, size, 2) / size))
    smoothing = ((rotations - low) / (high - low)).clamp(0, 1)
    if not torch.allclose(divisors, 1 / ((1 - smoothing) / factor + smoothing), rtol=1e-3):
        raise ModelError("its rope_freqs are not Llama 3's, and no others are supported")
    return rope | _LLAMA_3 | {"rope_type": "llama3", "factor": factor}
