"""Each family's config fields that are more than a renamed key. `fields` holds those that are."""

from gguf import ExpertGatingFuncType

from forkwright.runtime.models.families.config import FULL, LINEAR, SLIDING
from forkwright.runtime.models.gguf.metadata import Fields, Metadata
from forkwright.runtime.models.gguf.rope import yarn_scale

_KV_HEADS, _MLP_SIZES = "attention.head_count_kv", "feed_forward_length"


def llama(fields: Fields, metadata: Metadata) -> Fields:
    return {"model_type": "mixtral"} if "num_local_experts" in fields else {}


def mistral_3(fields: Fields, metadata: Metadata) -> Fields:
    rope = dict(fields["rope_parameters"])
    if beta := metadata.get("attention.temperature_scale"):
        interval = metadata.get("rope.scaling.original_context_length") or metadata["context_length"]
        rope |= {"llama_4_scaling_beta": beta, "original_max_position_embeddings": interval}
    if (slope := metadata.get("rope.scaling.yarn_log_multiplier")) and rope["rope_type"] == "yarn":
        scale = rope.get("attention_factor", yarn_scale(rope["factor"]))
        rope["attention_factor"] = scale / yarn_scale(rope["factor"], slope)
    return {"rope_parameters": rope}


def qwen_3_mixture(fields: Fields, metadata: Metadata) -> Fields:
    return {"norm_topk_prob": True}


def qwen_3_vl(fields: Fields, metadata: Metadata) -> Fields:
    _check_text_rope(metadata)
    return {}


def qwen_3_5(fields: Fields, metadata: Metadata) -> Fields:
    _check_text_rope(metadata)
    attends = _every(metadata.get("full_attention_interval", 4), metadata.layers)
    if "attention.recurrent_layers" in metadata:
        attends = [not is_recurrent for is_recurrent in metadata.per_layer("attention.recurrent_layers")]
    return {
        "layer_types": [FULL if each else LINEAR for each in attends],
        "linear_value_head_dim": _scan_head_size(metadata),
        "partial_rotary_factor": fields["rope_parameters"].get("partial_rotary_factor", 1.0),
    }


def gemma_2(fields: Fields, metadata: Metadata) -> Fields:
    metadata.require("rope.freq_base_swa", fields["rope_parameters"]["rope_theta"])
    types = _window_types(metadata, fields.get("sliding_window", 4096), period=2)
    return {"layer_types": types, "query_pre_attn_scalar": _gemma_scalar(fields, largest_layers=46)}


def gemma_3(fields: Fields, metadata: Metadata) -> Fields:
    return {
        "layer_types": _window_types(metadata, fields.get("sliding_window"), period=6),
        "query_pre_attn_scalar": _gemma_scalar(fields, largest_layers=62),
        "rope_parameters": _gemma_ropes(fields, metadata),
    }


def gemma_4(fields: Fields, metadata: Metadata) -> Fields:
    """The plain keys describe the full layers, whereas a config's plain fields describe the sliding ones."""
    types = _window_types(metadata, fields["sliding_window"], period=6)
    head_sizes = {FULL: fields["head_dim"], SLIDING: metadata["attention.key_length_swa"]}
    metadata.require("rope.dimension_count", head_sizes[FULL])
    metadata.require("rope.dimension_count_swa", head_sizes[SLIDING])
    layers = [
        {"head_dim": head_sizes[kind], "num_key_value_heads": heads}
        for kind, heads in zip(types, metadata.per_layer(_KV_HEADS), strict=True)
    ]
    mlp_sizes, first_full = metadata.per_layer(_MLP_SIZES), f"blk.{types.index(FULL)}"
    return layers[0] | {
        "layer_types": types,
        "per_layer_config": {number: own for number, own in enumerate(layers) if own != layers[0]},
        "rope_parameters": _gemma_ropes(fields, metadata),
        "attention_k_eq_v": f"{first_full}.attn_k.weight" in metadata.tensors
        and f"{first_full}.attn_v.weight" not in metadata.tensors,
        "intermediate_size": mlp_sizes[0],
        "use_double_wide_mlp": mlp_sizes[-1] != mlp_sizes[0],
        "enable_moe_block": "num_experts" in fields,
        "hidden_size_per_layer_input": metadata.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": fields["vocab_size"],
    }


def gpt_oss(fields: Fields, metadata: Metadata) -> Fields:
    """Files from older converters lack `yarn_truncate`, which the published models turn off."""
    rope = fields["rope_parameters"]
    metadata.require("rope.freq_base_swa", rope["rope_theta"])
    return {
        "layer_types": _window_types(metadata, fields["sliding_window"], period=2),
        "rope_parameters": {"truncate": False} | rope if rope["rope_type"] == "yarn" else rope,
    }


def granite(fields: Fields, metadata: Metadata) -> Fields:
    """Granite 4 is stored as this if it has no Mamba layer, with the keys of the layers that it lacks."""
    metadata.ignore("ssm.", *(["expert_"] if metadata.architecture == "granite" else []))
    metadata.require("rope.scaling.finetuned", True)  # False turns off RoPE.
    return _granite_scale(fields)


def granite_hybrid(fields: Fields, metadata: Metadata) -> Fields:
    shared, experts = metadata.get("expert_shared_feed_forward_length"), fields.get("num_local_experts", 0)
    return _granite_scale(fields) | {
        "layer_types": [FULL if heads else LINEAR for heads in metadata.per_layer(_KV_HEADS)],
        "position_embedding_type": "rope" if metadata.get("rope.scaling.finetuned", True) else "nope",
        "num_local_experts": experts,
        "shared_intermediate_size": shared or fields["intermediate_size"],
        "mamba_expand": metadata["ssm.inner_size"] // fields["hidden_size"],
        "mamba_d_head": _scan_head_size(metadata),
        "mamba_conv_bias": metadata.has_tensor(".ssm_conv1d.bias"),
        "mamba_proj_bias": metadata.has_tensor(".ssm_in.bias"),
    }


def nemotron_h(fields: Fields, metadata: Metadata) -> Fields:
    """A layer has attention if it has KV heads, a feed-forward if it has a size for one, or else Mamba."""
    metadata.require("expert_gating_func", 0, ExpertGatingFuncType.SIGMOID)
    feed_forward = "moe" if "n_routed_experts" in fields else "mlp"
    sizes = zip(metadata.per_layer(_KV_HEADS), metadata.per_layer(_MLP_SIZES), strict=True)
    return {
        "layers_block_type": [FULL if heads else feed_forward if size else LINEAR for heads, size in sizes],
        "layer_norm_epsilon": metadata.get("attention.layer_norm_epsilon") or fields["rms_norm_eps"],
        "norm_topk_prob": metadata.get("expert_weights_norm", False),
        "mamba_head_dim": _scan_head_size(metadata),
        "use_conv_bias": metadata.has_tensor(".ssm_conv1d.bias"),
        "use_bias": metadata.has_tensor(".ssm_in.bias"),
    }


def lfm_2(fields: Fields, metadata: Metadata) -> Fields:
    metadata.require("attention.sliding_window", 0)
    return {
        "layer_types": [FULL if heads else "conv" for heads in metadata.per_layer(_KV_HEADS)],
        "block_auto_adjust_ff_dim": False,  # The converter has adjusted it.
    }


def lfm_2_mixture(fields: Fields, metadata: Metadata) -> Fields:
    metadata.require("expert_gating_func", ExpertGatingFuncType.SIGMOID)
    return lfm_2(fields, metadata) | {
        "num_dense_layers": metadata.get("leading_dense_block_count", 0),
        "use_expert_bias": metadata.has_tensor(".exp_probs_b.bias"),
    }


def _every(period: int, layers: int) -> list[bool]:
    """Whether each layer is the last of its period."""
    return [bool(period) and (layer + 1) % period == 0 for layer in range(layers)]


def _window_types(metadata: Metadata, window: int | None, period: int) -> list[str]:
    slides = metadata.stored("attention.sliding_window_pattern", period) if window else 1
    if not isinstance(slides, list):
        slides = [not is_full for is_full in _every(slides, metadata.layers)]
    return [SLIDING if is_sliding else FULL for is_sliding in slides]


def _check_text_rope(metadata: Metadata) -> None:
    """M-RoPE is plain RoPE for text, whose position is on the first three axes and not on the fourth."""
    if any(metadata.stored("rope.dimension_sections", [])[3:]):
        raise metadata.refusal("rope.dimension_sections")


def _scan_head_size(metadata: Metadata) -> int:
    return int(metadata["ssm.inner_size"] // metadata["ssm.time_step_rank"])


def _gemma_scalar(fields: Fields, largest_layers: int) -> int:
    """GGUF omits Gemma's attention scale, which follows the head size in all but the largest model."""
    is_largest = fields["num_hidden_layers"] == largest_layers
    return int(fields["hidden_size"] // fields["num_attention_heads"] if is_largest else fields["head_dim"])


def _gemma_ropes(fields: Fields, metadata: Metadata) -> Fields:
    local = {"rope_type": "default", "rope_theta": metadata.get("rope.freq_base_swa", 10_000.0)}
    return {FULL: fields["rope_parameters"], SLIDING: local}


def _granite_scale(fields: Fields) -> Fields:
    return {"attention_multiplier": fields.get("attention_multiplier", fields["head_dim"] ** -0.5)}
