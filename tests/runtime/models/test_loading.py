import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from forkwright.protocol.errors import InputError, ModelError
from forkwright.runtime.models import Checkpoint
from forkwright.runtime.options import RunnerOptions
from tests.runtime.models.support import SMALL_MODEL, edit_config, load, save_tiny


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def test_a_hub_name_opens():
    checkpoint = Checkpoint.open(SMALL_MODEL)
    assert (checkpoint.name, checkpoint.vocabulary_size, checkpoint.max_context) == (SMALL_MODEL, 49152, 8192)


def test_opening_needs_no_weights_and_loading_needs_safetensors(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert Checkpoint.open(folder).vocabulary_size == 101
    with pytest.raises(ModelError, match="only safetensors"):
        load(folder)


@pytest.mark.parametrize("name", ["HuggingFaceTB/no-such-model", "/no/such/folder", "not a name", ""])
def test_an_unknown_model_is_named(name):
    with pytest.raises(ModelError, match=repr(name)):
        Checkpoint.open(name)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "unknown"}, "hidden_act"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"sliding_window": 64}, "sliding_window"),
        ({"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 0}, "layers"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"head_dim": 7}, "head_dim"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(folder, fields, cause):
    edit_config(folder, **fields)
    with pytest.raises(ModelError, match=cause):
        Checkpoint.open(folder)


@pytest.mark.parametrize(
    ("file", "content"), [("config.json", "{"), ("config.json", "[]"), ("model.safetensors", "x")]
)
def test_a_damaged_file_is_named(folder, file, content):
    (folder / file).write_text(content)
    with pytest.raises(ModelError, match=file):
        load(folder)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"num_hidden_layers": 3}, "no tensor 'model.layers.2"),
        ({"num_hidden_layers": 1}, "tensors that its config does not"),
        ({"intermediate_size": 64}, "shape"),
    ],
)
def test_weights_that_disagree_with_the_config_are_refused(folder, fields, cause):
    edit_config(folder, **fields)
    with pytest.raises(ModelError, match=cause):
        load(folder)


def test_integer_weights_are_refused(folder):
    weights = folder / "model.safetensors"
    save_file({name: tensor.to(torch.int8) for name, tensor in load_file(weights).items()}, weights)
    with pytest.raises(ModelError, match="int8"):
        load(folder)


@pytest.mark.parametrize("shard", ["missing.safetensors", "../outside.safetensors"])
def test_shards_must_be_in_the_folder(folder, shard):
    (folder / "model.safetensors").rename(folder.parent / "outside.safetensors")
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {"lm_head.weight": shard}})
    )
    with pytest.raises(ModelError, match="which its index names"):
        load(folder)


@pytest.mark.parametrize(
    "options",
    [
        {"threads": 0},
        {"step_tokens": 0},
        {"kv_cache_tokens": 1.5},
        {"quantize": "int3"},
        {"kernels": "gpu"},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        RunnerOptions(**options)


@pytest.mark.parametrize(
    "options",
    [{"device": "abacus"}, {"kv_cache_tokens": 10**15}, {"quantize": "int8", "kernels": "reference"}],
)
def test_an_option_that_cannot_be_met_is_named(original, options):
    with pytest.raises(InputError, match=next(iter(options))):
        load(original, **options)


def test_the_pool_holds_the_tokens_asked_for(original):
    assert load(original, kv_cache_tokens=33).cache_layout.pages.full == 3
    assert load(original, kv_cache_tokens=None).cache_layout.pages.full > 1000
