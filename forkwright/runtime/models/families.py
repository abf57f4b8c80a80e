"""The supported model families, each described by how it differs from Llama."""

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


def find_family(fields: Mapping[str, Any]) -> Family:
    """Find the family for a `config.json`. Raises if it turns on a field that the family does not support."""
    model_type, classes = str(fields.get("model_type")), fields.get("architectures")
    family = FAMILIES.get(model_type)
    if family is None or classes not in (None, [family.model_class]):
        supported = ", ".join(known.model_class for known in FAMILIES.values())
        raise ModelError(
            f"its architecture, {classes or model_type}, is not supported (supported: {supported})"
        )
    for part in (fields, fields.get("text_config")):
        if isinstance(part, Mapping):
            _check_fields(part, family)
    return family


def setting(config: Any, field: str) -> Any:
    """Read a config field that only some families have. If it is absent, return its off value."""
    value = getattr(config, field, None)
    return _OFF_VALUES[field] if value is None else value


def _check_fields(fields: Mapping[str, Any], family: Family) -> None:
    for field, off in _OFF_VALUES.items():
        value = fields.get(field)
        if field == "layer_types" and isinstance(value, list) and not fields.get("sliding_window"):
            value = [kind for kind in value if kind != "full_attention"] or None
        if field not in family.fields and value not in (None, off):
            raise ModelError(f"{field}={fields[field]!r:.200} is not supported in {family.model_class}")
