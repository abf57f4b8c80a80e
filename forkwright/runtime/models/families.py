"""The supported model families, each described by how it differs from Llama."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from forkwright.protocol.errors import ModelError


@dataclass(frozen=True)
class Family:
    model_class: str
    fields: tuple[str, ...] = ()
    """The config fields in `_OFF_VALUES` that this family supports."""
    query_key_value_bias: bool = False
    norms_heads: bool = False
    is_fused: bool = False
    """Queries, keys and values are stored as one matrix, and so are gate and up."""
    is_gemma: bool = False
    """Embeddings are scaled, each block's output is normalized too, and norms store `weight - 1`."""
    has_experts: bool = False
    has_vision: bool = False
    """The checkpoint is multimodal. Only its text model is loaded."""


_WINDOWS = ("sliding_window", "layer_types")
_BIASES = ("attention_bias", "mlp_bias")
_EXPERTS = ("num_experts", "num_local_experts")
_GEMMA = (*_WINDOWS, "attention_bias", "query_pre_attn_scalar", "final_logit_softcapping")
_GRANITE = ("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling")
_GEMMA_3 = Family("Gemma3ForCausalLM", _GEMMA, norms_heads=True, is_gemma=True)

FAMILIES = {
    "llama": Family("LlamaForCausalLM", _BIASES),
    "mistral": Family("MistralForCausalLM", _WINDOWS),
    "qwen2": Family("Qwen2ForCausalLM", _WINDOWS, query_key_value_bias=True),
    "qwen3": Family("Qwen3ForCausalLM", (*_WINDOWS, "attention_bias"), norms_heads=True),
    "smollm3": Family("SmolLM3ForCausalLM", (*_WINDOWS, *_BIASES, "no_rope_layers")),
    "phi3": Family("Phi3ForCausalLM", ("sliding_window", "partial_rotary_factor"), is_fused=True),
    "gemma2": Family("Gemma2ForCausalLM", (*_GEMMA, "attn_logit_softcapping"), is_gemma=True),
    "gemma3_text": _GEMMA_3,
    "gemma3": replace(_GEMMA_3, model_class="Gemma3ForConditionalGeneration", has_vision=True),
    "granite": Family("GraniteForCausalLM", (*_GRANITE, *_BIASES)),
    "granitemoe": Family("GraniteMoeForCausalLM", (*_GRANITE, *_EXPERTS, "attention_bias"), has_experts=True),
    "mixtral": Family("MixtralForCausalLM", (*_EXPERTS, "sliding_window"), has_experts=True),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        (*_EXPERTS, "sliding_window", "attention_bias", "norm_topk_prob"),
        norms_heads=True,
        has_experts=True,
    ),
}

# Config fields that change the computation, each with the value that turns it off. Some no family supports.
_OFF_VALUES = {
    "attention_bias": False,
    "attention_chunk_size": None,
    "attention_multiplier": None,
    "attn_logit_softcapping": None,
    "clip_qkv": None,
    "dual_chunk_attention_config": None,
    "embedding_multiplier": 1,
    "final_logit_softcapping": None,
    "is_causal": True,
    "layer_types": None,
    "lm_head_bias": False,
    "logits_scaling": 1,
    "mlp_bias": False,
    "no_rope_layers": None,
    "norm_topk_prob": True,
    "num_experts": None,
    "num_local_experts": None,
    "partial_rotary_factor": 1,
    "per_layer_config": None,
    "quantization_config": None,
    "query_pre_attn_scalar": None,
    "residual_multiplier": 1,
    "rope_interleaved": False,
    "sliding_window": None,
    "use_bidirectional_attention": False,
    "use_mrope": False,
}

# Limits that a config may also turn off with 0.
_LIMITS = ("attn_logit_softcapping", "final_logit_softcapping", "sliding_window")


def find_family(fields: Mapping[str, Any]) -> Family:
    model_type, classes = str(fields.get("model_type")), fields.get("architectures")
    family = FAMILIES.get(model_type)
    if family is None or classes not in (None, [], [family.model_class]):
        supported = ", ".join(known.model_class for known in FAMILIES.values())
        raise ModelError(
            f"its architecture, {classes or model_type}, is not supported (supported: {supported})"
        )
    return family


def supported_fields(fields: Mapping[str, Any], family: Family) -> dict[str, Any]:
    """A config without the fields that the family does not support. Raises if one of them has an effect."""
    unsupported = [field for field in _OFF_VALUES if field in fields and field not in family.fields]
    for field in unsupported:
        if _has_effect(field, fields, family):
            raise ModelError(f"{field}={fields[field]!r:.200} is not supported in {family.model_class}")
    kept = {field: value for field, value in fields.items() if field not in unsupported}
    if isinstance(kept.get("text_config"), Mapping):
        kept["text_config"] = supported_fields(kept["text_config"], family)
    return kept | {field: None for field in _LIMITS if kept.get(field) == 0}


def setting(config: Any, field: str) -> Any:
    """Read a config field that only some families have. If it is absent, return its off value."""
    value = getattr(config, field, None)
    return _OFF_VALUES[field] if value is None else value


def _has_effect(field: str, fields: Mapping[str, Any], family: Family) -> bool:
    value, off = fields[field], _OFF_VALUES[field]
    if value in (None, off) or (off is None and not value):
        return False
    match field, value:
        case "attention_multiplier", float():
            size = fields.get("query_pre_attn_scalar") or _head_size(fields)
            return not (size and math.isclose(value, size**-0.5, rel_tol=1e-6))
        case "query_pre_attn_scalar", _:
            return bool(value != _head_size(fields))
        case "layer_types", list():
            return set(value) != {"sliding_attention" if _has_window(fields, family) else "full_attention"}
        case "sliding_window", int():
            return _has_window(fields, family)
        case "no_rope_layers", list():
            return not all(value)
        case "norm_topk_prob", _:
            return family.has_experts
    return True


def _head_size(fields: Mapping[str, Any]) -> int:
    """It is 0 if the config leaves it to the family's defaults."""
    heads = fields.get("num_attention_heads")
    return int(fields.get("head_dim") or (heads and fields.get("hidden_size", 0) // heads) or 0)


def _has_window(fields: Mapping[str, Any], family: Family) -> bool:
    """Whether `sliding_window` is turned on and, in a family that has no window, would hide any token."""
    window = fields.get("sliding_window")
    if not window or fields.get("use_sliding_window") is False:
        return False
    if "sliding_window" in family.fields:
        return True
    rope = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
    context = fields.get("max_position_embeddings", math.inf) * (rope.get("factor") or 1)
    return window < context and "sliding_attention" in (fields.get("layer_types") or ["sliding_attention"])
