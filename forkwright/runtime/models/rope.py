"""Reads a config's RoPE frequencies and scaling, and the context length that they allow."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from forkwright.protocol.errors import ModelError

_COMMON = {"rope_type", "type", "rope_theta", "partial_rotary_factor"}
_SCALING = {"factor", "original_max_position_embeddings"}

# Each supported type's parameters. Others change frequencies as a sequence grows, invalidating cached keys.
_KINDS = {
    "default": _SCALING - {"factor"},
    "linear": _SCALING,
    "llama3": _SCALING | {"low_freq_factor", "high_freq_factor"},
    "yarn": _SCALING
    | {"attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate", "finetuned"},
    "longrope": _SCALING | {"attention_factor", "short_factor", "long_factor"},
}


@dataclass(frozen=True)
class Rope:
    frequencies: Tensor
    scale: float
    max_context: int


def read_rope(config: Any, head_size: int, layer_type: str, may_be_partial: bool) -> Rope:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    own_type = layer_type if layer_type in config.rope_parameters else None
    parameters = config.rope_parameters[own_type] if own_type else config.rope_parameters
    kind, rotary_fraction = parameters["rope_type"], parameters.get("partial_rotary_factor") or 1
    if kind not in _KINDS:
        raise ModelError(f"rope_type={kind!r} is not supported (supported: {', '.join(_KINDS)})")
    if unknown := parameters.keys() - _COMMON - _KINDS[kind]:
        raise ModelError(f"{min(unknown)} is not supported with rope_type={kind!r}")
    if rotary_fraction != 1 and not (may_be_partial and 0 < rotary_fraction < 1):
        raise ModelError(f"partial_rotary_factor={rotary_fraction} is not supported")
    size, context = (
        int(head_size * rotary_fraction),
        _max_context(kind, parameters, config.max_position_embeddings),
    )
    if size % 2 or size < 2:
        raise ModelError(f"its config is not valid: RoPE needs an even head_dim, not {size}")
    if kind != "default":
        return Rope(*ROPE_INIT_FUNCTIONS[kind](config, layer_type=own_type), context)
    exponents = torch.arange(0, size, 2, dtype=torch.float32) / size
    return Rope(1.0 / parameters["rope_theta"] ** exponents, 1.0, context)


def _max_context(kind: str, parameters: dict[str, Any], declared: int) -> int:
    original: int = parameters.get("original_max_position_embeddings", declared)
    if kind == "longrope":
        # One token past this, every position takes the long factors, and all cached keys would be wrong.
        return min(original, declared)
    if kind == "yarn":
        # Model cards turn YaRN on by adding its parameters, and leave the declared length as it was.
        return max(int(original * (parameters.get("factor") or 1)), declared)
    return declared
