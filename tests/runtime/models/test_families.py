"""Each family against transformers. The Triton kernels meet them in `tests/kernels/triton/cases`."""

import math
import random

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from forkwright.protocol.errors import ModelError
from forkwright.runtime.models import Checkpoint
from forkwright.runtime.models.architecture import read_architecture
from tests.runtime.models.families import FAMILIES, LONG_ROPE, expected, found, journey, step, tiny_model
from tests.runtime.models.scoring import FORK, LENGTH, score_in_a_crowd
from tests.runtime.models.support import chunk_for, edit_config, load

SEQUENCES = journey(75)
TEXTS = [
    random.Random(0).choices(range(101), k=FORK) + random.Random(seed).choices(range(101), k=LENGTH - FORK)
    for seed in (1, 2, 3)
]


def assert_matches(folder, model):
    ours = found(load(folder, kernels="reference"), SEQUENCES)
    assert_close(ours, expected(model, SEQUENCES), atol=2e-4, rtol=0)


def score_on_the_cpu(folder, **options):
    """Checks that each text alone, in one chunk and on one thread, gets the same bits as in the crowd."""
    crowd = score_in_a_crowd(load(folder, kernels="cpu", threads=2, **options), TEXTS)
    single = load(folder, kernels="cpu", threads=1, **options)
    alone = [step(single, chunk_for(single, text, 0, list(range(6))))[FORK:-1] for text in TEXTS]
    assert torch.equal(torch.tensor(crowd), torch.stack(alone))
    return torch.tensor(crowd)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_through_chunks_a_cache_hit_forks_rejected_drafts_and_a_preemption(tmp_path, family):
    model = tiny_model(family)
    model.save_pretrained(tmp_path)
    with torch.inference_mode():
        oracle = model(torch.tensor(TEXTS), use_cache=False).logits.log_softmax(-1)[:, FORK:-1]
    reference = score_in_a_crowd(load(tmp_path, kernels="reference"), TEXTS)
    assert_close(torch.tensor(reference), oracle, atol=2e-4, rtol=0)
    assert_close(score_on_the_cpu(tmp_path), oracle, atol=5e-3, rtol=0)


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_5"])
def test_quantized_answers_are_identical_in_any_batch(tmp_path, family):
    tiny_model(family).to(torch.bfloat16).save_pretrained(tmp_path)
    assert score_on_the_cpu(tmp_path, quantize="int8").isfinite().all()


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma3", {}),
        ("granitemoe", {}),
        ("mixtral", {}),
        ("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": []}),
        (
            "qwen3_5_text",
            FAMILIES["qwen3_5"] | {"layer_types": ["linear_attention"] * 2 + ["full_attention"]},
        ),
        ("qwen3_5_moe", FAMILIES["qwen3_5_moe_text"] | {"attention_bias": True}),
        ("mistral3", {"model_type": "mistral", "rope_parameters": None}),
        ("gemma4_text", {"sliding_window": 512}),
        ("nemotron_h", {"moe_latent_size": None, "time_step_limit": [0.0, math.inf], "mlp_bias": True}),
        ("lfm2", {"layer_types": ["conv"] * 3, "block_auto_adjust_ff_dim": False}),
        ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False}),
        (
            "granitemoehybrid",
            {"layer_types": ["attention"] * 2, "num_local_experts": 0, "position_embedding_type": "rope"},
        ),
    ],
)
def test_other_settings_in_checkpoints_named_as_transformers_holds_them(tmp_path, family, changes):
    model = tiny_model(family, **changes)
    model.save_pretrained(tmp_path, save_original_format=False)
    assert_matches(tmp_path, model)


def edit_tensors(folder, edit):
    path = folder / "model.safetensors"
    save_file({name: tensor.contiguous().clone() for name, tensor in edit(load_file(path)).items()}, path)


def test_qwen3_vl_experts_as_published(tmp_path):
    model = tiny_model("qwen3_vl_moe")
    model.save_pretrained(tmp_path)
    edit_config(tmp_path, transformers_version="4.57.0.dev0")
    edit_tensors(tmp_path, lambda tensors: {n: t.mT if ".experts." in n else t for n, t in tensors.items()})
    assert_matches(tmp_path, model)


@pytest.mark.parametrize(
    ("family", "unused"),
    [
        ("qwen3_5", "mtp.fc.weight"),
        ("nemotron_h", "mtp.layers.0.eh_proj.weight"),
        ("gemma4_text", "model.layers.4.self_attn.k_proj.weight"),
    ],
)
def test_published_tensors_that_are_never_used_are_skipped(tmp_path, family, unused):
    model = tiny_model(family)
    model.save_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors | {unused: torch.ones(3)})
    assert_matches(tmp_path, model)


def test_sliding_layers_are_in_the_window_group_unless_they_see_the_whole_context():
    gemma = {"model_type": "gemma3_text", "num_hidden_layers": 12, "max_position_embeddings": 4096}
    narrow, wide = (read_architecture(gemma | {"sliding_window": window}) for window in (512, 4096))
    assert ([group.layers for group in narrow.kv_groups], narrow.window) == ([2, 10], 512)
    assert ([group.layers for group in wide.kv_groups], wide.window) == ([12, 0], 0)


def test_an_expert_that_is_not_chosen_is_not_computed(tmp_path):
    model = tiny_model("mixtral", num_local_experts=3, num_experts_per_tok=1)
    for layer in model.model.layers:
        layer.mlp.gate.weight.data[1] = -layer.mlp.gate.weight.data[0]
        layer.mlp.gate.weight.data[2] = 0
        layer.mlp.experts.down_proj.data[2] = torch.nan
    model.save_pretrained(tmp_path)
    assert found(load(tmp_path, kernels="cpu"), SEQUENCES).isfinite().all()


def test_long_rope_ends_where_its_frequencies_would_change(tmp_path):
    tiny_model("phi3").config.save_pretrained(tmp_path)
    assert Checkpoint.open(tmp_path).max_context == 128


def test_yarn_lengthens_the_context():
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    assert read_architecture({"model_type": "qwen2", "rope_scaling": yarn}).max_context == 131072


def test_yarns_attn_factor_is_not_applied_as_in_transformers(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    model = tiny_model("qwen3", rope_scaling=yarn | {"attn_factor": 0.8782488562869419})
    model.save_pretrained(tmp_path)
    assert "attn_factor" in (tmp_path / "config.json").read_text()
    assert_matches(tmp_path, model)


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("llama", {"num_experts": 0, "num_local_experts": 0, "norm_topk_prob": False, "architectures": []}),
        ("llama", {"sliding_window": 8, "use_sliding_window": False, "no_rope_layers": [1, 1]}),
        ("llama", {"sliding_window": 8, "layer_types": ["full_attention"] * 2, "query_pre_attn_scalar": 6}),
        ("llama", {"sliding_window": 512, "attn_logit_softcapping": 0.0, "attention_multiplier": 6**-0.5}),
        ("llama", {"rope_parameters": {"rope_theta": 1e4, "factor": 1.0, "mrope_section": None}}),
        ("mixtral", {"layer_types": ["sliding_attention"] * 2, "dual_chunk_attention_config": {}}),
        ("qwen3_moe", {"shared_expert_intermediate_size": 0, "qkv_bias": False, "sliding_window": 0}),
    ],
)
def test_fields_that_change_nothing_leave_the_logits_as_they_were(tmp_path, family, fields):
    model = tiny_model(family)
    model.save_pretrained(tmp_path)
    edit_config(tmp_path, **fields)
    assert_matches(tmp_path, model)


@pytest.mark.parametrize(
    ("family", "fields", "cause"),
    [
        ("qwen2_moe", {}, "qwen2_moe.*Qwen3MoeForCausalLM"),
        ("llama", {"residual_multiplier": 0.5}, "residual_multiplier"),
        ("llama", {"no_rope_layers": [1, 0]}, "no_rope_layers"),
        ("llama", {"head_dim": 16, "attention_multiplier": 0.5}, "attention_multiplier"),
        ("llama", {"rope_parameters": {"rope_theta": 1e4, "llama_4_scaling_beta": 0.1}}, "scaling_beta"),
        ("mixtral", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("mistral", {"attention_bias": True}, "attention_bias"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk"),
        ("qwen3", {"num_hidden_layers": 1, "layer_types": ["linear_attention"]}, "linear_attention"),
        ("qwen3", {"num_hidden_layers": 1, "layer_types": ["sliding_attention"]}, "sliding_window"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"text_config": {"use_bidirectional_attention": True}}, "use_bidirectional_attention"),
        ("gemma2", {"hidden_activation": "gelu"}, "hidden_activation"),
        ("mixtral", {"num_experts_per_tok": 9}, "num_experts_per_tok"),
        ("granite", {"logits_scaling": 0}, "not valid"),
        ("phi3", {"hidden_size": 192, "rope_scaling": LONG_ROPE | {"short_mscale": 1.2}}, "short_mscale"),
        ("qwen3_5", {"text_config": {"output_gate_type": "sigmoid"}}, "output_gate_type"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_5_text", {"linear_num_key_heads": 5}, "linear_num_key_heads"),
        ("qwen3_5_moe_text", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3", {"rope_parameters": {"rope_theta": 1e4, "mrope_section": [1, 1]}}, "mrope_section"),
        ("mistral3", {"text_config": {"model_type": "mistral4"}}, "mistral4"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {"per_layer_config": {"0": {"sliding_window": 8}}}, "sliding_window"),
        ("gemma4_text", {"per_layer_config": {"0": {"skip": ["mlp"]}}}, "skip"),
        ("gemma4_text", {"per_layer_config": {"0": {"num_key_value_heads": 1}}}, "KV heads"),
        ("gemma4_text", {"num_kv_shared_layers": 30}, "shares keys and values"),
        ("gpt_oss", {"swiglu_limit": 10.0}, "swiglu_limit"),
        ("granitemoehybrid", {"normalization_function": "layernorm"}, "normalization_function"),
        ("nemotron_h", {"n_group": 2}, "n_group"),
        ("nemotron_h", {"mlp_hidden_act": "silu"}, "mlp_hidden_act"),
        ("lfm2", {"conv_L_cache": 0, "full_attn_idxs": [1]}, "conv_L_cache"),
    ],
)
def test_what_a_family_cannot_honour_is_refused(family, fields, cause):
    with pytest.raises(ModelError, match=cause):
        read_architecture({"model_type": family} | fields)
