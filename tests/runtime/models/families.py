"""A tiny random model of each family, and a journey through a runner that transformers can check."""

import random

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from forkwright.protocol.step import Chunk, LogitsRequest, StepPlan
from tests.runtime.models.support import TINY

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
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}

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
    "qwen3_moe": {
        "num_experts": 7,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 18,
        "mlp_only_layers": [0],
    },
}


def tiny_model(family, **changes):
    fields = TINY | NO_TOKENS | FAMILIES.get(family, {}) | changes
    if family == "gemma3":
        fields = {
            "text_config": fields,
            "vision_config": VISION | {"image_size": 32},
            "mm_tokens_per_image": 4,
        }
    torch.manual_seed(0)
    # Only eager attention applies Gemma 2's cap.
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **fields), attn_implementation="eager", experts_implementation="eager"
    )
    for name, parameter in model.named_parameters():
        parameter.data.normal_(1.0 if "norm" in name and "gemma" not in family else 0.0, 0.25)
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
    runner.forward(StepPlan(list(chunks), rows, list(copies)))
    return torch.tensor(
        [answer.targets for answer in runner.sample([LogitsRequest(targets=range(101))] * len(rows))]
    )


def found(runner, sequences):
    """The trunk in two chunks, and then both branches in one step, on its pages and on a copy of its last."""
    first, second = sequences
    length, pages = len(first) - 6, [9, 3, 7, 1, 5, 2]
    own = [*pages[: length // 16], 11, 12]
    ends = Chunk(first[length:], length, pages), Chunk(second[length:], length, own)
    return torch.cat(
        [
            step(runner, Chunk(first[:13], 0, pages)),
            step(runner, Chunk(first[13:length], 13, pages)),
            step(runner, *ends, copies=[(pages[length // 16], 11)]),
        ]
    )
