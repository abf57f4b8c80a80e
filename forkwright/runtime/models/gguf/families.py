"""llama.cpp's architectures, each with the family that it was converted from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from forkwright.runtime.models.gguf import fields, names
from forkwright.runtime.models.gguf.metadata import Fields, Metadata


@dataclass(frozen=True)
class GgufFamily:
    model_type: str
    more_fields: Callable[[Fields, Metadata], Fields] = lambda _fields, _metadata: {}
    tensor_names: Mapping[str, str] = field(default_factory=lambda: names.LLAMA)
    keys: Mapping[str, str] = field(default_factory=dict)
    """The config field for each key that only this family has, or that it calls by another name."""
    interleaves_rope: bool = False
    """Whether llama.cpp's converter permuted Q and K for its RoPE, which rotates adjacent dimensions."""


def _scan_keys(taps: str, state_size: str, groups: str, heads: str) -> dict[str, str]:
    return {
        "ssm.conv_kernel": taps,
        "ssm.state_size": state_size,
        "ssm.group_count": groups,
        "ssm.time_step_rank": heads,
    }


_EXPERTS = {"expert_count": "num_experts"}
_QWEN_3_5_KEYS = _scan_keys(
    "linear_conv_kernel_dim", "linear_key_head_dim", "linear_num_key_heads", "linear_num_value_heads"
)
_LFM_2_KEYS = {"attention.layer_norm_rms_epsilon": "norm_eps", "shortconv.l_cache": "conv_L_cache"}

_NEMOTRON_H = GgufFamily(
    "nemotron_h",
    fields.nemotron_h,
    names.NEMOTRON_H,
    _scan_keys("conv_kernel", "ssm_state_size", "n_groups", "mamba_num_heads")
    | {
        "expert_count": "n_routed_experts",
        "expert_shared_count": "n_shared_experts",
        "expert_shared_feed_forward_length": "moe_shared_expert_intermediate_size",
        "expert_weights_scale": "routed_scaling_factor",
        "moe_latent_size": "moe_latent_size",
    },
    interleaves_rope=True,
)
_GRANITE = GgufFamily("granite", fields.granite, interleaves_rope=True)

GGUF_FAMILIES = {
    "llama": GgufFamily("llama", fields.llama, interleaves_rope=True),
    "mistral3": GgufFamily("ministral3", fields.mistral_3, interleaves_rope=True),
    "qwen2": GgufFamily("qwen2"),
    "qwen3": GgufFamily("qwen3"),
    "qwen3moe": GgufFamily("qwen3_moe", fields.qwen_3_mixture),
    "qwen3vl": GgufFamily("qwen3_vl_text", fields.qwen_3_vl),
    "qwen3vlmoe": GgufFamily("qwen3_vl_moe_text", fields.qwen_3_vl),
    "qwen35": GgufFamily("qwen3_5_text", fields.qwen_3_5, names.QWEN_3_5, _QWEN_3_5_KEYS),
    "qwen35moe": GgufFamily(
        "qwen3_5_moe_text",
        fields.qwen_3_5,
        names.QWEN_3_5,
        _QWEN_3_5_KEYS | _EXPERTS | {"expert_shared_feed_forward_length": "shared_expert_intermediate_size"},
    ),
    "smollm3": GgufFamily("smollm3", interleaves_rope=True),
    "phi3": GgufFamily("phi3", tensor_names=names.PHI_3),
    "gemma2": GgufFamily("gemma2", fields.gemma_2, names.GEMMA),
    "gemma3": GgufFamily("gemma3_text", fields.gemma_3, names.GEMMA),
    "gemma4": GgufFamily(
        "gemma4_text",
        fields.gemma_4,
        names.GEMMA_4,
        _EXPERTS
        | {"expert_used_count": "top_k_experts", "attention.shared_kv_layers": "num_kv_shared_layers"},
    ),
    "gpt-oss": GgufFamily("gpt_oss", fields.gpt_oss, names.GPT_OSS),
    "granite": _GRANITE,
    "granitemoe": replace(_GRANITE, model_type="granitemoe"),
    "granitehybrid": GgufFamily(
        "granitemoehybrid",
        fields.granite_hybrid,
        names.GRANITE_HYBRID,
        _scan_keys("mamba_d_conv", "mamba_d_state", "mamba_n_groups", "mamba_n_heads"),
        interleaves_rope=True,
    ),
    "nemotron_h": _NEMOTRON_H,
    "nemotron_h_moe": _NEMOTRON_H,
    "lfm2": GgufFamily("lfm2", fields.lfm_2, names.LFM_2, _LFM_2_KEYS),
    "lfm2moe": GgufFamily("lfm2_moe", fields.lfm_2_mixture, names.LFM_2, _LFM_2_KEYS | _EXPERTS),
}
