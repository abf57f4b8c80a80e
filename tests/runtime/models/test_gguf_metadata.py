"""Metadata that changes nothing is accepted. Metadata that changes the arithmetic is applied or refused."""

import math
from pathlib import Path

import pytest
from torch.testing import assert_close

from forkwright.protocol.errors import ModelError
from forkwright.runtime.models import Checkpoint
from tests.formats.compare import compare
from tests.formats.gguf_files import with_keys

SAMPLES = Path(__file__).parent / "quantized"

QWEN3_CODER = {"expert_shared_feed_forward_length": 0}
R1_0528 = {"rope.scaling.yarn_attn_factor": 0.8782488562869419}
GRANITE_4 = {
    "attention.head_count_kv": [1],
    "expert_count": 0,
    "expert_shared_feed_forward_length": 8,
    "expert_used_count": 0,
    "rope.scaling.finetuned": True,
    "ssm.conv_kernel": 4,
    "ssm.inner_size": 32,
}
ROUTING = {
    "expert_gating_func": 1,
    "expert_group_count": 1,
    "expert_shared_count": 0,
    "expert_weights_norm": True,
    "expert_weights_scale": 1.0,
    "leading_dense_block_count": 0,
}
DEFAULTS = {
    "attention.causal": True,
    "attention.clamp_kqv": 0.0,
    "attention.key_length_swa": 8,
    "attention.rope_pattern": [True],
    "attention.scale": 8**-0.5,
    "attention.sliding_window": 512,
    "embedding_length_out": 16,
    "expert_weights_norm": False,
    "final_logit_softcapping": 0.0,
    "logit_scale": 1.0,
    "rope.dimension_sections": [0, 0, 0, 0],
    "rope.scaling.attn_factor": 1.0,
    "rope.scaling.yarn_beta_fast": 16.0,
}


@pytest.fixture
def edited(tmp_path):
    return lambda sample, keys: with_keys(SAMPLES / f"{sample}.gguf", tmp_path / "model.gguf", keys)


@pytest.mark.parametrize(
    ("sample", "keys"),
    [
        ("qwen3_moe", QWEN3_CODER | ROUTING),
        ("qwen2", R1_0528 | {"rope.scaling.yarn_ext_factor": 1.0, "rope.scaling.attn_factor": 1.0}),
        ("granite", GRANITE_4),
        ("mistral", DEFAULTS),
        ("mistral", {"rope.scaling.type": "none", "rope.scaling.factor": 4.0}),
        ("qwen3", {"rope.scaling.type": "yarn", "rope.scaling.factor": 0.0}),
        ("gemma2", {"attention.sliding_window_pattern": [True, False], "rope.freq_base_swa": 1e4}),
        ("gemma3_text", {"attention.sliding_window_pattern": 6, "attn_logit_softcapping": 0.0}),
        ("gpt_oss", {"rope.scaling.yarn_truncate": None, "rope.freq_base_swa": 900.0}),
        ("qwen3_5", {"attention.recurrent_layers": None, "full_attention_interval": 2}),
        ("nemotron_h_moe", {"rope.dimension_count": 6, "expert_gating_func": 2}),
    ],
)
def test_keys_that_change_nothing_leave_the_logits_of_the_original_model(edited, sample, keys):
    assert_close(*compare(edited(sample, keys), kernels="reference"), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("sample", "key", "value"),
    [
        ("qwen3_moe", "expert_shared_feed_forward_length", 8),
        ("qwen3_moe", "expert_weights_norm", False),
        ("mixtral", "expert_weights_scale", 2.5),
        ("mixtral", "expert_gating_func", 2),
        ("qwen3", "attention.causal", False),
        ("qwen3", "attention.key_length_swa", 4),
        ("qwen2", "rope.scaling.yarn_log_multiplier", 0.1),
        ("qwen2", "rope.scaling.yarn_ext_factor", 0.0),
        ("gemma2", "attention.head_count_kv", [1, 2]),
        ("gemma2", "rope.freq_base_swa", 500.0),
        ("granite", "rope.scaling.finetuned", False),
        ("qwen3", "ssm.conv_kernel", 4),
        ("qwen3_vl", "rope.dimension_sections", [1, 1, 0, 1]),
        ("qwen3_5_moe", "expert_weights_scale", 2.5),
        ("gemma4", "rope.dimension_count_swa", 2),
        ("gemma4", "rope.scaling.factor", 2.0),
        ("gpt_oss", "rope.freq_base_swa", 500.0),
        ("nemotron_h_moe", "expert_group_count", 2),
        ("nemotron_h_moe", "expert_used_count", [0, 2, 1]),
        ("lfm2", "attention.sliding_window", 4),
        ("lfm2_moe", "expert_gating_func", 1),
    ],
)
def test_a_key_that_changes_the_arithmetic_is_refused_by_name(edited, sample, key, value):
    with pytest.raises(ModelError, match=key):
        Checkpoint.open(edited(sample, {key: value}))


@pytest.mark.parametrize("key", ["rope.scaling.factor", "rope.scale_linear"])
def test_a_factor_without_a_type_scales_linearly(edited, key):
    (plain,) = Checkpoint.open(SAMPLES / "mistral.gguf").architecture.ropes
    (scaled,) = Checkpoint.open(edited("mistral", {key: 4.0})).architecture.ropes
    assert_close(scaled.frequencies, plain.frequencies / 4)


def test_attn_factor_multiplies_yarns_own_scale(edited):
    (rope,) = Checkpoint.open(edited("qwen2", {"rope.scaling.attn_factor": 0.5})).architecture.ropes
    assert rope.scale == pytest.approx(0.5 * (1 + 0.1 * math.log(4)))


def test_a_pattern_chooses_the_windowed_layers(edited):
    checkpoint = Checkpoint.open(edited("gemma3_text", {"attention.sliding_window_pattern": 3}))
    assert [layer.window for layer in checkpoint.architecture.attention] == [9, 9, None] * 2


def test_granite_without_an_attention_scale_has_the_usual_one(edited):
    (layer,) = Checkpoint.open(edited("granite", {"attention.scale": None})).architecture.attention
    assert layer.scale == pytest.approx(8**-0.5)
