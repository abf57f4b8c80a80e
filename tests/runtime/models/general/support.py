"""Shrinks any of transformers' families to a tiny random model, and takes a runner through a journey."""

import json
import random

import torch
from transformers import AutoConfig

from forkwright.protocol.step import Chunk, LogitsRequest, StepPlan
from forkwright.runtime.models.general.classes import find_model_class, read_config

VOCABULARY = 101
LAYERS = 4

_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    512: "max_position_embeddings n_positions",
    50: "index_topk",  # As long as the journey's longest sequence.
    32: "hidden_size n_embd d_model word_embed_proj_dim embedding_size embed_dim",
    25: "index_block_size",
    24: "intermediate_size ffn_dim decoder_ffn_dim n_inner moe_intermediate_size intermediate_size_mlp "
    "shared_expert_intermediate_size shared_intermediate_size dense_intermediate_size share_expert_dim "
    "ffn_hidden_size expert_ffn_hidden_size mlp_dim dff",
    21: "sliding_window attention_chunk_size",
    16: "q_lora_rank kv_lora_rank index_head_dim floor_scale",
    12: "qk_nope_head_dim",
    8: "head_dim qk_rope_head_dim hidden_size_per_layer_input",
    6: "v_head_dim num_experts num_local_experts n_routed_experts moe_num_experts",
    LAYERS: "num_hidden_layers n_layer num_layers decoder_layers depth rotary_dim "
    "num_attention_heads n_head num_heads decoder_attention_heads",
    2: "num_key_value_heads num_experts_per_tok moe_k moe_topk index_n_heads index_topk_blocks",
    1: "n_group topk_group first_k_dense_replace",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_UNSET_BY_DEFAULT = ("num_experts_per_tok", "num_key_value_heads", "head_dim", "sliding_window")


def shrink(fields):
    """Small sizes, with the first and last layers' kinds."""
    small, layers = {}, fields.get("num_hidden_layers")
    for name, value in fields.items():
        if name == "per_layer_config" and value:
            value = {LAYERS - 1: shrink(value[max(value, key=int)]) | {"head_dim": 16}}
        elif isinstance(value, dict) and name.endswith("_config"):
            value = shrink(value)
        elif name in _SMALL and ((type(value) is int and value > 0) or name in _UNSET_BY_DEFAULT):
            value = _SMALL[name]
        elif isinstance(value, list) and len(value) == layers:
            value = value[: LAYERS - 1] + value[-1:]
        elif name.endswith("token_id") and value is not None:
            value = 0 if name in ("pad_token_id", "bos_token_id", "eos_token_id") else VOCABULARY - 1
        small[name] = value
    if "kv_lora_rank" in small:
        small["num_key_value_heads"] = small["num_attention_heads"]
        small.pop("qk_head_dim", None)
    return small


def tiny_fields(family, **changes):
    fields = shrink(json.loads(AutoConfig.for_model(family).to_json_string(use_diff=False)))
    fields.get("text_config", fields).update(changes)
    return fields


def looped_fields(**changes):
    """Dory runs its middle layers twice. A small `initializer_range` would amplify rounding errors."""
    layers = {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1}
    kinds = ["sliding_attention", "full_attention"] * 2
    return tiny_fields("dory", **layers, layer_types=kinds, initializer_range=1.0, **changes)


def random_model(fields):
    config = read_config(fields)
    torch.manual_seed(0)
    model = find_model_class(config)._from_config(
        config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.2
    return model.eval()


def largest_error(runner, model):
    """A prefix in two chunks. Then, in one step: its next chunk, a fork, a cache hit and a new sequence."""
    tokens = random.Random(0).choices(range(1, VOCABULARY - 1), k=70)
    trunk, fork, hit, new = tokens[:50], tokens[:43] + tokens[50:56], tokens[:32] + tokens[56:57], tokens[57:]
    steps = [
        [(trunk, 0, 13, [9])],
        [(trunk, 13, 43, [9, 3, 7])],
        [
            (fork, 43, 49, [9, 3, 11, 12]),
            (new, 0, 13, [4]),
            (trunk, 43, 50, [9, 3, 7, 1]),
            (hit, 32, 33, [9, 3, 5]),
        ],
    ]
    errors = []
    for step, copies in zip(steps, ([], [], [(7, 11)]), strict=True):
        chunks = [_chunk(*each) for each in step]
        expected = torch.cat([_logprobs(model, sequence)[start:stop] for sequence, start, stop, _ in step])
        rows = [row for row in range(len(expected)) if row % 5 != 2]
        runner.forward(StepPlan(chunks, rows, copies, [(first + 1, second + 1) for first, second in copies]))
        outputs = runner.sample([LogitsRequest(targets=range(VOCABULARY))] * len(rows))
        errors.append((torch.tensor([output.targets for output in outputs]) - expected[rows]).abs().max())
    return float(torch.stack(errors).max())


def _chunk(sequence, start, stop, pages):
    return Chunk(sequence[start:stop], start, pages, window_pages=[page + 1 for page in pages])


def _logprobs(model, sequence):
    with torch.inference_mode():
        return model(input_ids=torch.tensor([sequence]), use_cache=False).logits[0].log_softmax(-1)
