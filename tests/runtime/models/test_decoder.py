"""The decoder against transformers in float32."""

import random
from pydoc_data.topics import topics

import pytest
import torch
from tokenizers import Tokenizer
from torch.testing import assert_close

from tests.runtime.models.support import SMALL_MODEL, expected_logprobs, load, logprobs, save_tiny

TOKENS = random.Random(0).choices(range(101), k=150)

ROPE = {"rope_theta": 500.0, "factor": 4.0}
SHORT_ROPE = ROPE | {"original_max_position_embeddings": 128}
VARIANTS = {
    "plain": {},
    "bfloat16, tied": {"dtype": torch.bfloat16, "tie_word_embeddings": True},
    "float16, sharded": {"dtype": torch.float16, "shard_size": "10KB"},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "own head size": {"head_dim": 40, "num_key_value_heads": 6, "num_hidden_layers": 1},
    "gelu": {"hidden_act": "gelu_pytorch_tanh", "rms_norm_eps": 0.1},
    "linear rope": {"rope_parameters": ROPE | {"rope_type": "linear"}},
    "yarn rope": {"rope_parameters": SHORT_ROPE | {"rope_type": "yarn"}},
    "llama3 rope": {
        "rope_parameters": SHORT_ROPE
        | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    },
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_tiny_models_on_both_back_ends(tmp_path, variant):
    expected = expected_logprobs(save_tiny(tmp_path, **VARIANTS[variant]), TOKENS)
    assert_close(logprobs(load(tmp_path, kernels="reference"), TOKENS, 37), expected, atol=1e-4, rtol=0)
    assert_close(logprobs(load(tmp_path, kernels="cpu"), TOKENS, 37), expected, atol=5e-3, rtol=0)


@pytest.fixture(scope="module")
def text():
    tokens = Tokenizer.from_pretrained(SMALL_MODEL).encode(topics["specialnames"]).ids[:513]
    return tokens, expected_logprobs(SMALL_MODEL, tokens)


@pytest.mark.parametrize(
    ("options", "cost"), [({"quantize": "int8"}, 0.01), ({"kv_cache_dtype": "int8"}, 0.01)]
)
def test_quantization_costs_little_perplexity(text, options, cost):
    tokens, expected = text
    found = logprobs(load(SMALL_MODEL, **options), tokens)
    assert (expected - found).mean().exp() == pytest.approx(1, abs=cost)
