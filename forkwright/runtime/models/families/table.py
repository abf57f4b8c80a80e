"""The tuned families, each described by how it differs from Llama."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from forkwright.kernels.interface import SWIGLU_LIMIT, SWIGLU_SLOPE, Activation
from forkwright.protocol.errors import ModelError
from forkwright.runtime.models.families import blocks, feed_forwards, images, mixers
from forkwright.runtime.models.families.config import FULL, LINEAR, SLIDING
from forkwright.runtime.models.families.family import Family
from forkwright.runtime.models.families.mixers import HEAD_NORMS, attention_in, attention_layers

_WINDOWS = ("sliding_window", "layer_types")
_BIASES = ("attention_bias", "mlp_bias")
_EXPERTS = ("num_experts", "num_local_experts")
_GEMMA = (*_WINDOWS, "attention_bias", "final_logit_softcapping")
_GRANITE = ("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling")
# M-RoPE has positions on three axes. For text they are equal, which makes it plain RoPE.
_MROPE = ("mrope_section", "mrope_interleaved")
_VISION = ("vision_tower", "multi_modal_projector")

_QWEN_3 = Family(
    "Qwen3ForCausalLM", (*_WINDOWS, "attention_bias"), layer_types=attention_layers(head_norms=HEAD_NORMS)
)
_QWEN_3_VL = replace(
    _QWEN_3, model_class="Qwen3VLTextModel", fields=(*_MROPE, "attention_bias"), unused_parts=("visual",)
)
_QWEN_3_5 = Family(
    "Qwen3_5ForCausalLM",
    (*_MROPE, "layer_types", "attention_bias", "partial_rotary_factor"),
    fixed={"attn_output_gate": (True,), "output_gate_type": ("silu", "swish"), "mlp_only_layers": ([],)},
    layer_types={FULL: attention_in(head_norms=HEAD_NORMS, is_gated=True), LINEAR: mixers.gated_delta_net},
    norm_offset=1,
    unused_parts=("visual", "mtp"),
)
_GEMMA_2 = Family(
    "Gemma2ForCausalLM",
    (*_GEMMA, "query_pre_attn_scalar", "attn_logit_softcapping"),
    blocks=blocks.gemma_blocks,
    activation="hidden_activation",
    scales_embeddings=True,
    norm_offset=1,
)
_LFM_2 = Family(
    "Lfm2ForCausalLM",
    ("layer_types",),
    fixed={"block_use_swiglu": (True,), "use_pos_enc": (True,)},
    layer_types={
        FULL: attention_in(output="out_proj", head_norms=("q_layernorm", "k_layernorm")),
        "conv": mixers.short_convolution,
    },
    feed_forward=feed_forwards.lfm_2_mlp,
    blocks=blocks.lfm_2_blocks,
    activation=Activation.SILU,
    norm_epsilon="norm_eps",
    final_norm="embedding_norm",
)

FAMILIES = {
    "llama": Family("LlamaForCausalLM", _BIASES, unused_parts=("vision_model", "connector")),
    "mistral": Family("MistralForCausalLM", _WINDOWS, unused_parts=_VISION),
    "ministral3": Family(
        "Ministral3ForCausalLM",
        ("sliding_window", "llama_4_scaling_beta", "max_position_embeddings"),
        unused_parts=_VISION,
    ),
    "mixtral": Family(
        "MixtralForCausalLM", (*_EXPERTS, "sliding_window"), feed_forward=feed_forwards.mixture
    ),
    "qwen2": Family("Qwen2ForCausalLM", _WINDOWS, layer_types=attention_layers(input_bias=True)),
    "qwen3": _QWEN_3,
    "qwen3_moe": replace(
        _QWEN_3,
        model_class="Qwen3MoeForCausalLM",
        fields=(*_EXPERTS, "sliding_window", "attention_bias", "norm_topk_prob"),
        feed_forward=feed_forwards.qwen_3_mixture,
    ),
    "qwen3_vl_text": _QWEN_3_VL,
    "qwen3_vl_moe_text": replace(
        _QWEN_3_VL,
        model_class="Qwen3VLMoeTextModel",
        fields=(*_QWEN_3_VL.fields, *_EXPERTS),
        feed_forward=feed_forwards.qwen_3_vl_mixture,
    ),
    "qwen3_5_text": _QWEN_3_5,
    "qwen3_5_moe_text": replace(
        _QWEN_3_5,
        model_class="Qwen3_5MoeForCausalLM",
        fields=(*_QWEN_3_5.fields, "num_experts"),
        feed_forward=feed_forwards.qwen_3_5_mixture,
    ),
    "smollm3": Family("SmolLM3ForCausalLM", (*_WINDOWS, *_BIASES, "no_rope_layers")),
    "phi3": Family(
        "Phi3ForCausalLM",
        ("sliding_window", "partial_rotary_factor"),
        layer_types=attention_layers(is_fused=True),
        feed_forward=feed_forwards.phi_mlp,
    ),
    "gemma2": _GEMMA_2,
    "gemma3_text": replace(
        _GEMMA_2,
        model_class="Gemma3ForCausalLM",
        fields=(*_GEMMA, "query_pre_attn_scalar"),
        layer_types=attention_layers(head_norms=HEAD_NORMS),
        unused_parts=_VISION,
    ),
    "gemma4_text": Family(
        "Gemma4ForCausalLM",
        (*_GEMMA, "num_experts", "per_layer_config", "use_bidirectional_attention"),
        fixed={"use_bidirectional_attention": ("vision",)},
        layer_types=dict.fromkeys((FULL, SLIDING), mixers.gemma_4_attention),
        feed_forward=feed_forwards.gemma_4_feed_forward,
        blocks=blocks.gemma_4_blocks,
        activation="hidden_activation",
        scales_embeddings=True,
        unused_parts=("vision_tower", "embed_vision", "audio_tower", "embed_audio"),
    ),
    "gpt_oss": Family(
        "GptOssForCausalLM",
        (*_WINDOWS, *_EXPERTS, "attention_bias"),
        fixed={"swiglu_limit": (SWIGLU_LIMIT,), "swiglu_alpha": (SWIGLU_SLOPE,), "hidden_act": ("silu",)},
        layer_types=attention_layers(has_sinks=True),
        feed_forward=feed_forwards.gpt_oss_mixture,
        activation=Activation.CLAMPED_SWIGLU,
    ),
    "granite": Family("GraniteForCausalLM", (*_GRANITE, *_BIASES)),
    "granitemoe": Family(
        "GraniteMoeForCausalLM", (*_GRANITE, *_EXPERTS, "attention_bias"), feed_forward=feed_forwards.mixture
    ),
    "granitemoehybrid": Family(
        "GraniteMoeHybridForCausalLM",
        (*_GRANITE, *_EXPERTS, "attention_bias", "layer_types"),
        fixed={"normalization_function": ("rmsnorm",), "position_embedding_type": ("rope", "nope")},
        layer_types={FULL: attention_in(), LINEAR: mixers.granite_mamba},
        feed_forward=feed_forwards.granite_4_feed_forward,
        uses_rope=lambda config, layer: bool(config.position_embedding_type == "rope"),
    ),
    "nemotron_h": Family(
        "NemotronHForCausalLM",
        ("layer_types", "mlp_bias", "num_local_experts", "norm_topk_prob"),
        fixed={
            "mlp_hidden_act": ("relu2",),
            "n_group": (1,),
            "n_shared_experts": (1,),
            "mamba_proj_bias": (False,),
        },
        layer_types={
            FULL: attention_in(module="mixer"),
            LINEAR: mixers.nemotron_mamba,
            "mlp": feed_forwards.nemotron_mlp,
            "moe": feed_forwards.nemotron_mixture,
        },
        feed_forward=None,
        blocks=blocks.single_block,
        activation=Activation.RELU,
        uses_rope=lambda config, layer: False,
        norm_epsilon="layer_norm_epsilon",
        embeddings="embeddings",
        final_norm="norm_f",
        unused_parts=("mtp",),
    ),
    "lfm2": _LFM_2,
    "lfm2_moe": replace(
        _LFM_2,
        model_class="Lfm2MoeForCausalLM",
        fields=("layer_types", "num_experts", "norm_topk_prob"),
        feed_forward=feed_forwards.lfm_2_mixture,
    ),
}


class Multimodal(NamedTuple):
    """A checkpoint whose text model the decoder runs. Its vision encoder is loaded apart, if it is needed."""

    model_class: str
    text_types: tuple[str, ...]
    """The families that its text model may have. The first is the default."""
    read_images: Callable[[Any], images.ImageSupport] = images.causal


MULTIMODAL = {
    "gemma3": Multimodal("Gemma3ForConditionalGeneration", ("gemma3_text",), images.gemma_3),
    "gemma4": Multimodal("Gemma4ForConditionalGeneration", ("gemma4_text",), images.gemma_4),
    "idefics3": Multimodal("Idefics3ForConditionalGeneration", ("llama",)),
    "mistral3": Multimodal("Mistral3ForConditionalGeneration", ("mistral", "ministral3")),
    "qwen3_vl": Multimodal("Qwen3VLForConditionalGeneration", ("qwen3_vl_text",), images.qwen_3_vl),
    "qwen3_vl_moe": Multimodal(
        "Qwen3VLMoeForConditionalGeneration", ("qwen3_vl_moe_text",), images.qwen_3_vl
    ),
    "qwen3_5": Multimodal("Qwen3_5ForConditionalGeneration", ("qwen3_5_text",)),
    "qwen3_5_moe": Multimodal("Qwen3_5MoeForConditionalGeneration", ("qwen3_5_moe_text",)),
}

TUNED_TYPES: dict[str, Family | Multimodal] = {**FAMILIES, **MULTIMODAL}


def text_model_type(fields: Mapping[str, Any]) -> str:
    """The key in `FAMILIES` of a config's text model."""
    model_type, classes = str(fields.get("model_type")), fields.get("architectures")
    entry = TUNED_TYPES.get(model_type)
    if entry is None or classes not in (None, [], [entry.model_class]):
        supported = ", ".join(each.model_class for each in TUNED_TYPES.values())
        raise ModelError(
            f"its architecture, {classes or model_type}, is not supported (supported: {supported})"
        )
    if isinstance(entry, Family):
        return model_type
    text = fields.get("text_config")
    text_type = text.get("model_type") if isinstance(text, Mapping) else None
    if text_type in (None, model_type):
        return entry.text_types[0]
    if text_type not in entry.text_types:
        raise ModelError(f"a text model of type {text_type!r:.100} is not supported in {entry.model_class}")
    return str(text_type)
