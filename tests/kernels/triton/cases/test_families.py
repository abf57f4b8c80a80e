"""The families against transformers, and adapters against PEFT."""

import os

import pytest
from torch.testing import assert_close

from forkwright.kernels.triton import backend
from forkwright.kernels.triton.backend import TritonOptions
from tests.kernels.triton.support import DEVICE, ON_GPU
from tests.runtime.models import adapters
from tests.runtime.models.families import FAMILIES, expected, found, journey, tiny_model
from tests.runtime.models.support import load

OPTIONS = {"device": str(DEVICE), "kernels": "triton", "dtype": "float32", "step_tokens": 32}

# The interpreter is slow, and these between them use nearly every operation.
EVERY = ON_GPU or os.environ.get("FORKWRIGHT_EVERY_VARIANT")
TRIED = list(FAMILIES) if EVERY else ["gemma4", "gpt_oss", "qwen3_5"]


@pytest.mark.parametrize("family", TRIED)
def test_logits_through_chunks_a_cache_hit_and_a_fork(tmp_path, family):
    window = {"sliding_window": 5} if "sliding_window" in FAMILIES[family] else {}
    model, sequences = tiny_model(family, **window), journey(17)
    model.save_pretrained(tmp_path)
    assert_close(found(load(tmp_path, **OPTIONS), sequences), expected(model, sequences), atol=1e-3, rtol=0)


def test_one_graph_serves_any_mix_of_adapters(tmp_path, graphs, monkeypatch):
    monkeypatch.setattr(backend, "TritonOptions", lambda *given, graphs: TritonOptions(*given, graphs=True))
    base, folders, tokens = (
        tiny_model("llama", num_hidden_layers=1),
        [tmp_path / "one", tmp_path / "two"],
        [7],
    )
    base.save_pretrained(tmp_path)
    models = [
        base,
        adapters.save_adapter(base, folders[0], target_modules="all-linear"),
        adapters.save_adapter(base, folders[1], target_modules=["v_proj", "up_proj"], r=3),
    ]
    runner = adapters.load_adapted(tmp_path, folders, **OPTIONS | {"step_tokens": 3})
    for mix in ([2, 0, 1], [0, 0, 0], [1, 2, 0]):
        oracle = adapters.expected_batch([models[adapter] for adapter in mix], tokens)
        assert_close(adapters.one_batch(runner, tokens, mix), oracle, atol=1e-3, rtol=0)
