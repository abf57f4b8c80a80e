"""Translates a GGUF file's RoPE metadata and tensors into transformers' `rope_parameters`."""

import math

import torch

from forkwright.kernels.quantization import dense
from forkwright.protocol.errors import ModelError
from forkwright.runtime.models.gguf.blocks import read_tensor
from forkwright.runtime.models.gguf.metadata import Fields, Metadata

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")

_YARN_FIELDS = {
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
}

_SCALING_KEYS = (*_YARN_FIELDS, "rope.scale_linear", "rope.scaling.factor", "rope.scaling.type")

_LLAMA_3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}

_UNROTATED = 1e20
"""A divisor above this stands for a frequency of zero."""


def rope_parameters(metadata: Metadata, head_size: int) -> Fields:
    size = metadata.get("rope.dimension_count") or head_size
    original = metadata.get("rope.scaling.original_context_length") or metadata["context_length"]
    rope = {"rope_theta": metadata.get("rope.freq_base") or 10_000.0}
    if size != head_size:
        rope["partial_rotary_factor"] = size / head_size
    if scale := metadata.get("rope.scaling.attn_factor"):
        rope["attention_factor"] = scale
    scaling = _scaling(metadata, original)
    divisors, long, short = (
        dense(read_tensor(metadata.tensors[name])).tolist() if name in metadata.tensors else None
        for name in ROPE_TENSORS
    )
    if long or short:
        rope |= {
            "factor": metadata["context_length"] / original,
            "original_max_position_embeddings": original,
        }
        return rope | {"rope_type": "longrope", "long_factor": long, "short_factor": short}
    if not divisors or set(divisors) == {1}:
        return rope | scaling
    if scaling["rope_type"] != "default":
        raise ModelError("rope_freqs are not supported together with rope.scaling.factor")
    recover = _proportional_rope if max(divisors) > _UNROTATED else _llama_3_rope
    return recover(rope, torch.tensor(divisors), size)


def yarn_scale(factor: float, slope: float = 1.0) -> float:
    return 1 + 0.1 * slope * math.log(factor)


def _scaling(metadata: Metadata, original: int) -> Fields:
    """As in llama.cpp, a factor without a type is linear, and `attn_factor` multiplies YaRN's own scale."""
    keys = {key: metadata[key] for key in _SCALING_KEYS if key in metadata}
    kind = keys.get("rope.scaling.type", "linear")
    factor = keys.get("rope.scaling.factor") or keys.get("rope.scale_linear") or 1
    if kind == "none" or factor == 1:
        return {"rope_type": "default"}
    scaling = {"rope_type": kind, "factor": factor}
    if kind != "yarn":
        return scaling
    if scale := metadata.get("rope.scaling.attn_factor"):
        scaling["attention_factor"] = scale * yarn_scale(factor)
    options = {field: keys[key] for key, field in _YARN_FIELDS.items() if key in keys}
    return scaling | options | {"original_max_position_embeddings": original}


def _proportional_rope(rope: Fields, divisors: torch.Tensor, size: int) -> Fields:
    """Gemma 4 rotates only with the first of a head's frequencies."""
    rotated = int((divisors == 1).sum())
    if 2 * len(divisors) != size or (divisors[rotated:] < _UNROTATED).any():
        raise ModelError("its rope_freqs are not Gemma 4's, and no others are supported")
    # transformers multiplies this by the head size and rounds down.
    share = math.nextafter(rotated / len(divisors), 1)
    return rope | {"rope_type": "proportional", "partial_rotary_factor": share}


def _llama_3_rope(rope: Fields, divisors: torch.Tensor, size: int) -> Fields:
    """Recover Llama 3's RoPE scaling parameters from the per-frequency divisors that GGUF stores."""
    low, high, original = _LLAMA_3.values()
    factor = float(divisors.max())
    rotations = original / (2 * math.pi * rope["rope_theta"] ** (torch.arange(0, size, 2) / size))
    smoothing = ((rotations - low) / (high - low)).clamp(0, 1)
    if not torch.allclose(divisors, 1 / ((1 - smoothing) / factor + smoothing), rtol=1e-3):
        raise ModelError("its rope_freqs are not Llama 3's, and no others are supported")
    return rope | _LLAMA_3 | {"rope_type": "llama3", "factor": factor}
