"""Families on the general path, against transformers' plain forward pass."""

import pytest

from forkwright.runtime.models import Checkpoint
from forkwright.runtime.models.general.model import GeneralModel
from tests.runtime.models.general.support import largest_error, looped_fields, random_model, tiny_fields
from tests.runtime.models.support import load

IN_CI = [
    "gpt2",  # Learned positions.
    "opt",  # It takes the cache's length as one number.
    "llama4",  # Chunked attention, queries scaled by the cache's length, and a vision tower.
    "deepseek_v3",  # Values smaller than keys, and experts that are stored one by one.
    "deepseek_v32",  # A sparse indexer.
    "mimo_v2_flash",  # Sinks, and more KV heads in its windowed layers.
    "vaultgemma",  # A soft cap.
    "diffllama",  # Each layer attends twice.
    "dory",  # Looped layers.
]
SLOW = [
    *(
        "afmoe",
        "apertus",
        "arcee",
        "cohere2",
        "deepseek_v2",
        "ernie4_5",
        "exaone4",
        "gemma",
        "gemma4_unified",
        "glm4",
    ),
    *("glm4_moe", "glm_moe_dsa", "gpt_bigcode", "gpt_neox", "gptj", "kimi_k25", "laguna", "minimax_m2"),
    *("minimax_m3_vl", "muse_glimmer", "olmo2", "olmo3", "olmoe", "phi", "qwen2_moe", "seed_oss"),
    *("stablelm", "starcoder2", "step3p7"),
]
CHANGES = {"vaultgemma": {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 3}}


@pytest.mark.parametrize("family", [*IN_CI, *(pytest.param(each, marks=pytest.mark.slow) for each in SLOW)])
def test_a_family_matches_transformers(family, tmp_path):
    fields = looped_fields() if family == "dory" else tiny_fields(family, **CHANGES.get(family, {}))
    model = random_model(fields)
    model.save_pretrained(tmp_path)
    assert isinstance(Checkpoint.open(tmp_path).model, GeneralModel)
    assert largest_error(load(tmp_path), model) < 2e-4
