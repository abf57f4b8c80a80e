"""Reads a config's RoPE frequencies and scaling, and the context length that they allow."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from forkwright.protocol.errors import ModelError
from forkwright.runtime.models.families.config import UnsupportedSetting

_COMMON = {"rope_type", "type", "rope_theta", "partial_rotary_factor", "original_max_position_embeddings"}
_YARN = {"attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"}

# Each supported type's parameters. Others change frequencies as a sequence grows, invalidating cached keys.
_KINDS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
    # transformers and llama.cpp apply neither `attn_factor` nor `finetuned`.
    "yarn": {"factor", *_YARN, "attn_factor", "finetuned"},
    "longrope": {"factor", "attention_factor", "short_factor", "long_factor"},
    "proportional": {"factor"},
}

# With any type, a parameter changes nothing if it is null or has this value.
_OFF_VALUES = {
    "apply_yarn_scaling": True,
    "attention_factor": 1,
    "attn_factor": 1,
    "beta_fast": 32,
    "beta_slow": 1,
    "extrapolation_factor": 1,
    "factor": 1,
    "finetuned": False,
    "high_freq_factor": 4,
    "llama_4_scaling_beta": 0,
    "low_freq_factor": 1,
    "mrope_interleaved": False,
    "mscale": 1,
    "mscale_all_dim": 0,
    "truncate": True,
}


@dataclass(frozen=True)
class Rope:
    frequencies: Tensor
    scale: float
    max_context: int
    axes: tuple[int, ...] = ()
    """For M-RoPE: whether each frequency turns with an image's time (0), height (1) or width (2)."""


def read_rope(config: Any, head_size: int, layer_type: str, extras: Collection[str]) -> Rope:
    """`extras` names the parameters that only some families support."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    own_type = layer_type if layer_type in config.rope_parameters else None
    parameters = config.rope_parameters[own_type] if own_type else config.rope_parameters
    kind, rotary_fraction = parameters["rope_type"], parameters.get("partial_rotary_factor") or 1
    if kind not in _KINDS:
        message = f"rope_type={kind!r} is not supported (supported: {', '.join(_KINDS)})"
        raise UnsupportedSetting(message, "rope_type")
    active = {name for name, value in parameters.items() if value not in (None, _OFF_VALUES.get(name))}
    if unknown := active - _COMMON - _KINDS[kind] - set(extras):
        raise ModelError(f"{min(unknown)} is not supported with rope_type={kind!r}")
    may_be_partial = kind == "proportional" or "partial_rotary_factor" in extras
    if rotary_fraction != 1 and not (may_be_partial and 0 < rotary_fraction < 1):
        message = f"partial_rotary_factor={rotary_fraction} is not supported"
        raise UnsupportedSetting(message, "partial_rotary_factor")
    # Proportional RoPE spans the whole head, and gives the dimensions that it leaves alone a frequency of 0.
    size = head_size if kind == "proportional" else int(head_size * rotary_fraction)
    context = _max_context(kind, parameters, config.max_position_embeddings)
    if size % 2 or size < 2:
        raise ModelError(f"its config is not valid: RoPE needs an even head_dim, not {size}")
    axes = _axes(config, parameters, size // 2) if "mrope_section" in extras else ()
    if kind != "default":
        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, layer_type=own_type)
        return Rope(frequencies, scale, context, axes)
    exponents = torch.arange(0, size, 2, dtype=torch.float32) / size
    return Rope(1.0 / parameters["rope_theta"] ** exponents, 1.0, context, axes)


def _axes(config: Any, parameters: dict[str, Any], count: int) -> tuple[int, ...]:
    """The three take turns. Once height or width has had its share, time takes its turns."""
    default = [11, 11, 10] if config.model_type.startswith("qwen3_5") else [24, 20, 20]
    shares = parameters.get("mrope_section") or default
    return tuple(index % 3 if index // 3 < shares[index % 3] else 0 for index in range(count))


def _max_context(kind: str, parameters: dict[str, Any], declared: int) -> int:
    original: int = parameters.get("original_max_position_embeddings") or declared
    if kind == "longrope":
        # One token past this, every position takes the long factors, and all cached keys would be wrong.
        return min(original, declared)
    if kind == "yarn":
        # Model cards turn YaRN on by adding its parameters, and leave the declared length as it was.
        return max(int(original * (parameters.get("factor") or 1)), declared)
    return declared
