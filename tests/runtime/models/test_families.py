"""Each family against transformers. The Triton kernels meet them in `tests/kernels/triton/cases`."""

import random

import pytest
import torch
from torch.testing import assert_close

from forkwright.protocol.errors import ModelError
from forkwright.runtime.models import Checkpoint
from forkwright.runtime.models.architecture import read_architecture
from tests.runtime.models.families import FAMILIES, LONG_ROPE, expected, found, journey, tiny_model
from tests.runtime.models.support import edit_config, load
from tests.runtime.models.test_runner import answer_alone, answer_in_a_crowd, branches

SEQUENCES = journey(75)


def assert_matches(folder, model):
    oracle = expected(model, SEQUENCES)
    assert_close(found(load(folder, kernels="reference"), SEQUENCES), oracle, atol=2e-4, rtol=0)
    assert_close(found(load(folder, kernels="cpu", threads=2), SEQUENCES), oracle, atol=5e-3, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_through_chunks_a_cache_hit_and_a_fork(tmp_path, family):
    model = tiny_model(family)
    model.save_pretrained(tmp_path)
    assert_matches(tmp_path, model)


@pytest.mark.parametrize("family", ["gemma3", "granitemoe", "mixtral", "qwen3_moe"])
def test_checkpoints_named_as_transformers_holds_them_in_memory(tmp_path, family):
    changes = {"norm_topk_prob": True, "mlp_only_layers": []} if family == "qwen3_moe" else {}
    model = tiny_model(family, **changes)
    model.save_pretrained(tmp_path, save_original_format=False)
    assert_matches(tmp_path, model)


@pytest.mark.parametrize(
    ("family", "options"), [("qwen3_moe", {}), ("granitemoe", {"quantize": "int8"}), ("gemma3_text", {})]
)
def test_answers_are_identical_in_any_batch(tmp_path, family, options):
    tiny_model(family).to(torch.bfloat16).save_pretrained(tmp_path)
    rng, single = random.Random(0), load(tmp_path, threads=1, **options)
    prefix, endings = branches(rng, 16)
    alone = [answer_alone(single, prefix + ending, key) for key, ending in enumerate(endings)]
    assert answer_in_a_crowd(load(tmp_path, threads=3, **options), prefix, endings, rng) == alone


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
    ours = found(load(tmp_path, kernels="reference"), SEQUENCES)
    assert_close(ours, expected(model, SEQUENCES), atol=2e-4, rtol=0)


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
    ],
)
def test_what_a_family_cannot_honour_is_refused(family, fields, cause):
    with pytest.raises(ModelError, match=cause):
        read_architecture({"model_type": family} | fields)
