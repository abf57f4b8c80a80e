"""Each family against transformers. The Triton kernels meet them in `tests/kernels/triton/cases`."""

import random

import pytest
import torch
from torch.testing import assert_close

from forkwright.protocol.errors import ModelError
from forkwright.runtime.models import Checkpoint
from forkwright.runtime.models.architecture import read_architecture
from tests.runtime.models.families import FAMILIES, LONG_ROPE, expected, found, journey, tiny_model
from tests.runtime.models.support import load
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


@pytest.mark.parametrize(
    ("family", "fields", "cause"),
    [
        ("qwen2_moe", {}, "qwen2_moe.*Qwen3MoeForCausalLM"),
        ("llama", {"residual_multiplier": 0.5}, "residual_multiplier"),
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
