"""The tensors' names in GGUF, each with its name in a checkpoint.

A name here is a whole tensor's, or a module's, which then keeps its ".weight" or ".bias". `{}` stands for
an expert's number. Two tensors with one name are its halves: a gate and an up projection.
"""

Names = dict[str, str]


def _attention(module: str) -> Names:
    inputs = {f"attn_{letter}": f"{module}.{letter}_proj" for letter in "qkv"}
    return inputs | {"attn_output": f"{module}.o_proj"}


def _mlp(module: str, suffix: str = "") -> Names:
    return {f"ffn_{part}{suffix}": f"{module}.{part}_proj" for part in ("gate", "up", "down")}


def _granite_mlp(suffix: str) -> Names:
    inputs = {f"ffn_{part}{suffix}": "shared_mlp.input_linear" for part in ("gate", "up")}
    return inputs | {f"ffn_down{suffix}": "shared_mlp.output_linear"}


def _scan(module: str) -> Names:
    names = {
        "ssm_in": "in_proj",
        "ssm_conv1d": "conv1d",
        "ssm_dt.bias": "dt_bias",
        "ssm_a": "A_log",
        "ssm_d": "D",
        "ssm_norm": "norm",
        "ssm_out": "out_proj",
    }
    return {stored: f"{module}.{name}" for stored, name in names.items()}


LLAMA = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    **_attention("self_attn"),
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm",
    **_mlp("mlp"),
    "ffn_gate_inp": "mlp.gate",
    **_mlp("mlp.experts.{}", "_exps"),
}

PHI_3 = LLAMA | {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}

QWEN_3_5 = LLAMA | {
    **_scan("linear_attn"),
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    **_mlp("mlp.shared_expert", "_shexp"),
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}

GEMMA = LLAMA | {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}

GEMMA_4 = GEMMA | {
    "layer_output_scale.weight": "layer_scalar",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}

GPT_OSS = LLAMA | {
    "attn_sinks.weight": "self_attn.sinks",
    "ffn_gate_exps.bias": "mlp.experts.gate_up_proj_bias",
    "ffn_up_exps.bias": "mlp.experts.gate_up_proj_bias",
    "ffn_down_exps.bias": "mlp.experts.down_proj_bias",
}

GRANITE_HYBRID = LLAMA | _scan("mamba") | _granite_mlp("") | _granite_mlp("_shexp")

NEMOTRON_H = LLAMA | {
    "token_embd": "model.embeddings",
    "output_norm": "model.norm_f",
    "attn_norm": "norm",
    **_attention("mixer"),
    **_scan("mixer"),
    **_mlp("mixer"),
    **_mlp("mixer.shared_experts", "_shexp"),
    "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
    "ffn_latent_down": "mixer.fc1_latent_proj",
    "ffn_latent_up": "mixer.fc2_latent_proj",
}

LFM_2 = LLAMA | {
    "token_embd_norm": "model.embedding_norm",
    "attn_norm": "operator_norm",
    "attn_q_norm": "self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_layernorm",
    "attn_output": "self_attn.out_proj",
    "shortconv.in_proj": "conv.in_proj",
    "shortconv.conv": "conv.conv",
    "shortconv.out_proj": "conv.out_proj",
    "ffn_norm": "ffn_norm",
    "ffn_gate": "feed_forward.w1",
    "ffn_up": "feed_forward.w3",
    "ffn_down": "feed_forward.w2",
    "exp_probs_b.bias": "feed_forward.expert_bias",
}
