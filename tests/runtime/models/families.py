"""A tiny random model of each family, and a journey through a runner that transformers can check."""

import random
from copy import deepcopy

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from forkwright.protocol.step import LogitsRequest, StepPlan
from tests.runtime.models.support import TINY, chunk_for

NO_TOKENS = {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
WINDOW = {"sliding_window": 21}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
GEMMA = WINDOW | {"head_dim": 10, "query_pre_attn_scalar": 7, "final_logit_softcapping": 3.0}
GEMMA_3 = GEMMA | {
    "sliding_window_pattern": 2,
    "rope_theta": 900.0,
    "rope_local_base_freq": 30.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.3,
    "attention_multiplier": 0.2,
    "logits_scaling": 1.7,
    "attention_bias": True,
}
LONG_ROPE = {"type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [4.0, 5.0, 6.0]}
YARN = {"rope_type": "yarn", "rope_theta": 900.0, "factor": 32.0, "original_max_position_embeddings": 16}
QWEN_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 18}
MROPE = {"rope_type": "default", "rope_theta": 900.0, "mrope_section": [1, 1, 1], "mrope_interleaved": True}
QWEN_3_5 = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 24,
    "rope_parameters": MROPE | {"partial_rotary_factor": 0.25},
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 7,
}
GEMMA_4 = WINDOW | {
    "layer_types": ["sliding_attention", "full_attention"],
    "head_dim": 10,
    "global_head_dim": 24,
    "final_logit_softcapping": 3.0,
    "hidden_size_per_layer_input": 0,
}
LFM_2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}

FAMILIES = {
    "mistral": WINDOW | {"head_dim": 10},
    "qwen2": WINDOW | {"use_sliding_window": True, "max_window_layers": 1},
    "qwen3": {"head_dim": 22, "attention_bias": True, "tie_word_embeddings": True},
    "smollm3": WINDOW | {"use_sliding_window": True, "no_rope_layer_interval": 2, "mlp_bias": True},
    "phi3": WINDOW
    | {
        "hidden_size": 48,
        "partial_rotary_factor": 0.75,
        "rope_scaling": LONG_ROPE,
        "original_max_position_embeddings": 128,
    },
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0},
    "gemma3_text": GEMMA_3,
    "gemma3": GEMMA_3 | {"final_logit_softcapping": None},
    "granite": GRANITE | {"mlp_bias": True},
    "granitemoe": GRANITE | EXPERTS,
    "mixtral": WINDOW | EXPERTS,
    "qwen3_moe": QWEN_EXPERTS | {"mlp_only_layers": [0]},
    "qwen3_vl": {"head_dim": 10, "rope_parameters": MROPE},
    "qwen3_vl_moe": QWEN_EXPERTS | {"head_dim": 10, "rope_parameters": MROPE, "moe_intermediate_size": 22},
    "qwen3_5": QWEN_3_5,
    "qwen3_5_moe_text": QWEN_3_5 | QWEN_EXPERTS | {"shared_expert_intermediate_size": 26},
    "mistral3": {
        "model_type": "ministral3",
        "head_dim": 10,
        "rope_parameters": YARN | {"llama_4_scaling_beta": 0.5, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
    # Like the large models, and then like the small ones.
    "gemma4": GEMMA_4
    | {
        "pad_token_id": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 5,
        "top_k_experts": 2,
        "moe_intermediate_size": 18,
    },
    "gemma4_text": GEMMA_4
    | {
        "num_hidden_layers": 5,
        "layer_types": ["sliding_attention", *["sliding_attention", "full_attention"] * 2],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 6,
        "vocab_size_per_layer_input": 101,
    },
    "gpt_oss": WINDOW | EXPERTS | {"head_dim": 10, "rope_parameters": YARN | {"truncate": False}},
    "granitemoehybrid": GRANITE
    | EXPERTS
    | {
        "layer_types": ["mamba", "attention"],
        "position_embedding_type": "nope",
        "shared_intermediate_size": 26,
        "mamba_n_heads": 6,
        "mamba_d_state": 10,
        "mamba_chunk_size": 16,
        "mamba_proj_bias": True,
    },
    "nemotron_h": {
        "num_hidden_layers": 5,
        "hybrid_override_pattern": "M-*ME",
        "head_dim": 10,
        "mamba_num_heads": 6,
        "mamba_head_dim": 7,
        "n_groups": 2,
        "ssm_state_size": 10,
        "chunk_size": 16,
        "time_step_limit": [0.2, 1.5],
        "n_routed_experts": 6,
        "moe_intermediate_size": 18,
        "moe_shared_expert_intermediate_size": 26,
        "moe_latent_size": 14,
        "routed_scaling_factor": 2.5,
    },
    "lfm2": LFM_2 | {"conv_bias": True, "block_multiple_of": 8},
    "lfm2_moe": LFM_2 | QWEN_EXPERTS | {"num_dense_layers": 1, "routed_scaling_factor": 1.5},
}

VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
QWEN_VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "depth": 1,
    "num_heads": 1,
    "out_hidden_size": 36,
    "num_position_embeddings": 4,
    "patch_size": 2,
}
MULTIMODAL = {
    "gemma3": {"vision_config": VISION | {"image_size": 32}, "mm_tokens_per_image": 4},
    "gemma4": {"vision_config": VISION | {"num_key_value_heads": 1, "position_embedding_size": 4}},
    "mistral3": {"vision_config": VISION | {"image_size": 32}, "image_token_index": 101},
    **{family: {"vision_config": QWEN_VISION} for family in ["qwen3_vl", "qwen3_vl_moe"]},
    **{family: {"vision_config": QWEN_VISION} for family in ["qwen3_5", "qwen3_5_moe"]},
}


def tiny_model(family, **changes):
    fields, kind = TINY | NO_TOKENS | FAMILIES.get(family, {}) | changes, AutoModelForCausalLM
    if family in MULTIMODAL:
        fields, kind = MULTIMODAL[family] | {"text_config": fields}, AutoModelForImageTextToText
    config = AutoConfig.for_model(family, **deepcopy(fields))
    torch.manual_seed(0)
    # Only eager attention applies Gemma 2's cap.
    model = kind.from_config(config, attn_implementation="eager", experts_implementation="eager")
    for name, tensor in model.state_dict().items():
        # Norms start at 1, or at 0 where a family stores `weight - 1`.
        is_factor = "norm" in name or name.endswith(("scale", "scalar"))
        tensor.normal_(float(tensor.mean()) if is_factor else 0.0, 0.25)
        if family.startswith("gemma4") and "q_norm" in name:
            tensor /= len(tensor) ** 0.5  # Gemma 4 does not scale its attention scores.
    return model.eval()


def journey(length):
    """Two sequences of which the second leaves the first in the middle of a page, past any window."""
    rng = random.Random(0)
    first = rng.choices(range(101), k=length + 6)
    return first, first[:length] + rng.choices(range(101), k=6)


def expected(model, sequences):
    with torch.inference_mode():
        first, second = model(torch.tensor(sequences), use_cache=False).logits.log_softmax(-1)
    return torch.cat([first, second[-6:]])


def step(runner, *chunks, copies=()):
    rows = list(range(sum(len(chunk.tokens) for chunk in chunks)))
    window_copies = list(copies) if runner.cache_layout.window else []
    runner.forward(StepPlan(list(chunks), rows, list(copies), window_copies))
    return torch.tensor(
        [answer.targets for answer in runner.sample([LogitsRequest(targets=range(101))] * len(rows))]
    )


def found(runner, sequences):
    """The trunk in two chunks, and then both branches in one step, on its pages and on a copy of its last."""
    first, second = sequences
    length, pages = len(first) - 6, [9, 3, 7, 1, 5, 2]
    own = [*pages[: length // 16], 11, 12]
    ends = [
        chunk_for(runner, text[length:], length, table, 2) for text, table in ((first, pages), (second, own))
    ]
    return torch.cat(
        [
            step(runner, chunk_for(runner, first[:13], 0, pages, save=1)),
            step(runner, chunk_for(runner, first[13:length], 13, pages, 1, save=2)),
            step(runner, *ends, copies=[(pages[length // 16], 11)]),
        ]
    )
