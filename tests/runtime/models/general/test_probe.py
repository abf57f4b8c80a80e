"""What the general path accepts, limits and refuses, from a config alone."""

import json

import pytest
import torch
from transformers.models.olmo2 import modeling_olmo2 as olmo2

from forkwright.protocol.errors import ModelError
from forkwright.runtime.models import Checkpoint
from tests.runtime.models.general.support import looped_fields, tiny_fields


@pytest.fixture
def describe(tmp_path):
    def describe(fields):
        (tmp_path / "config.json").write_text(json.dumps(fields))
        return Checkpoint.open(tmp_path).model

    return describe


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"model_type": "t5"}, "encoder-decoder"),
        ({"model_type": "bert"}, "bidirectional"),
        ({"model_type": "bert", "architectures": ["BertModel"]}, "BertModel, is not a causal language model"),
        ({"model_type": "mpt"}, "attention interface"),
        ({"model_type": "gpt_neo"}, "GPT-Neo does not use"),
        ({"model_type": "falcon", "alibi": True}, "does not run over a paged cache"),
        ({"model_type": "minimax"}, "linear_attention layers keep a state"),
        ({"model_type": "olmo2", "hidden_size": "wide"}, "not valid.*hidden_size"),
        ({"model_type": "new", "auto_map": {"AutoConfig": "code.New"}}, "own code is never run"),
        ({}, "no model_type"),
    ],
)
def test_a_model_that_cannot_run_is_refused_with_the_reason(describe, fields, cause):
    with pytest.raises(ModelError, match=cause):
        describe(fields)


@pytest.mark.parametrize(
    "change",
    [
        lambda rows: rows + 0.1 * rows.roll(1, dims=1),
        lambda rows: rows.cumsum(1),
        lambda rows: rows * (1 + 0.1 * torch.arange(rows.shape[1]))[:, None],
    ],
    ids=["convolution", "recurrence", "implicit positions"],
)
def test_mixing_outside_attention_is_found_whatever_the_family_is_called(describe, monkeypatch, change):
    forward = olmo2.Olmo2MLP.forward
    monkeypatch.setattr(olmo2.Olmo2MLP, "forward", lambda self, rows: forward(self, change(rows)))
    with pytest.raises(ModelError, match="mixes tokens outside attention"):
        describe(tiny_fields("olmo2"))


def test_passes_through_a_loop_must_each_have_their_own_cache(describe):
    assert len(describe(looped_fields()).layers) == 6
    with pytest.raises(ModelError, match="keys of another pass"):
        describe(looped_fields(recurrent_kv_cache_mode="last_loop"))


def test_the_context_ends_where_the_path_would_stop_being_exact(describe):
    factors = {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "original_max_position_embeddings": 64}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 8.0, **factors}
    assert describe(tiny_fields("olmo2", rope_parameters=rope)).max_context == 64
    assert describe(tiny_fields("deepseek_v32", index_topk=48)).max_context == 48


def test_a_full_size_model_is_described_without_its_weights(describe):
    model = describe({"model_type": "gpt2", "auto_map": {"AutoModelForCausalLM": "code.Own"}})
    assert (model.vocabulary_size, model.max_context) == (50257, 1024)
    assert model.layers == (((12, 64), (12, 64), None),) * 12
    assert model.parameters == 124_439_808
    assert model.active_parameters == 12 * 12 * 768**2 + 768 * 50257


def test_a_tuned_wrapper_may_hold_another_text_model(describe):
    fields = tiny_fields("mistral3") | {"text_config": tiny_fields("olmo2")}
    assert describe(fields).untuned_reason == "olmo2 is not a tuned family"


def test_a_new_type_may_name_a_known_class(describe):
    fields = tiny_fields("olmo2") | {"model_type": "renamed", "architectures": ["Olmo2ForCausalLM"]}
    assert describe(fields).model_class is olmo2.Olmo2ForCausalLM


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"hidden_act": "mish"}, "hidden_act='mish'"),
        ({"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}, "dynamic"),
    ],
)
def test_a_tuned_family_takes_the_general_path_for_a_setting_that_transformers_has(describe, change, reason):
    model = describe(tiny_fields("llama", **change))
    assert reason in model.untuned_reason
    assert model.max_context == 512
