"""The checkpoints in `quantized/`, and the answers beside them, come from the scripts in tests/formats."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, Mxfp4Config

from forkwright.kernels.quantization import QuantizedWeight
from forkwright.protocol.errors import ModelError
from forkwright.runtime.models import Checkpoint
from forkwright.runtime.models.weights import read_weights
from tests.formats.compare import compare
from tests.formats.samples import logits_of, tiny_model
from tests.runtime.models.support import edit_config, load, logprobs

SAMPLES = Path(__file__).parent / "quantized"
QUERIES = "model.layers.0.self_attn.q_proj"

# The bits of a query weight in memory, and the most that a log-probability moves. FP8 is rounded again.
FORMATS = {
    "awq": (4, 0.005),
    "gptq-4-act-order": (4, 0.005),
    "gptq-4-v2": (4, 0.005),
    "gptq-8": (8, 0.005),
    "w4a16-act-order": (4, 0.005),
    "w8a16": (8, 0.005),
    "w8a8": (8, 0.005),
    "fp8-tensor": (8, 0.08),
    "fp8-channel": (8, 0.08),
    "fp8-block": (8, 0.08),
    "mxfp4": (4, 0.005),
    "nvfp4-and-mxfp8": (8, 0.08),
    "modelopt-nvfp4": (4, 0.005),
    "modelopt-mixed": (8, 0.08),
}


def edited(name, tmp_path, changes):
    """A copy whose tensors of the query projection are replaced, or with None removed."""
    folder = shutil.copytree(SAMPLES / name, tmp_path / name)
    shutil.copy(SAMPLES / f"{name}.json", tmp_path)
    tensors = load_file(SAMPLES / name / "model.safetensors")
    tensors |= {f"{QUERIES}.{part}": tensor for part, tensor in changes.items()}
    save_file({key: part for key, part in tensors.items() if part is not None}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("options", [{"kernels": "cpu", "activations": "int16"}, {"kernels": "reference"}])
@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_its_makers_answers(name, options):
    assert_close(*compare(SAMPLES / name, **options), atol=FORMATS[name][1], rtol=0)


@pytest.mark.parametrize("name", FORMATS)
def test_int8_activations_move_those_answers_little(name):
    ours, theirs = compare(SAMPLES / name, kernels="cpu")
    assert (ours - theirs).abs().mean() < 0.03


@pytest.mark.parametrize("name", FORMATS)
def test_weights_stay_quantized(name):
    checkpoint = Checkpoint.open(SAMPLES / name)
    with read_weights(checkpoint.weight_files(), checkpoint.index) as weights:
        weight = weights.projection(QUERIES, 64, 64, bias=False).weight
        weights.skip("")
    assert isinstance(weight, QuantizedWeight)
    assert (weight.bits, weight.order is not None) == (FORMATS[name][0], "act-order" in name)


def save_mxfp4_gpt_oss(folder):
    """With random blocks, since transformers quantizes to MXFP4 only on a GPU."""
    fields = {"num_hidden_layers": 2, "intermediate_size": 96, "head_dim": 16, "sliding_window": 8}
    tiny_model("gpt_oss", num_local_experts=4, num_experts_per_tok=2, **fields).float().save_pretrained(
        folder
    )
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        groups = (experts, outputs, inputs // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 124, groups, dtype=torch.uint8)
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})


def test_mxfp4_gpt_oss_matches_transformers(tmp_path):
    save_mxfp4_gpt_oss(tmp_path)
    tokens, settings = list(range(40)), Mxfp4Config(dequantize=True)
    oracle = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32, quantization_config=settings)
    expected = logits_of(oracle, tokens).log_softmax(-1)[range(39), tokens[1:]]
    assert_close(
        logprobs(load(tmp_path, device="cpu", kernels="reference"), tokens), expected, atol=1e-4, rtol=0
    )
    exact = load(tmp_path, device="cpu", threads=1, activations="int16")
    assert_close(logprobs(exact, tokens), expected, atol=0.005, rtol=0)
    runner = load(tmp_path, device="cpu", threads=1)
    assert torch.equal(logprobs(runner, tokens), logprobs(runner, tokens, chunk_size=3))


def test_a_row_is_the_same_in_any_chunk():
    runner, tokens = load(SAMPLES / "gptq-4-act-order", device="cpu", threads=1), list(range(40))
    assert torch.equal(logprobs(runner, tokens), logprobs(runner, tokens, chunk_size=3))


def test_a_layers_tensors_may_lie_in_different_shards(tmp_path):
    folder = edited("awq", tmp_path, {})
    tensors = load_file(SAMPLES / "awq/model.safetensors")
    (folder / "model.safetensors").unlink()
    shards = {name: f"{index % 3}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({name: tensors[name] for name in tensors if shards[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert torch.equal(compare(folder)[0], compare(SAMPLES / "awq")[0])


def test_old_gptq_files_have_needless_biases_and_no_group_numbers(tmp_path):
    folder = edited("gptq-4-v2", tmp_path, {"bias": torch.zeros(64), "g_idx": None})
    assert torch.equal(compare(folder)[0], compare(SAMPLES / "gptq-4-v2")[0])


def test_groups_narrower_than_the_kernels_are_rounded_again(tmp_path):
    stored = load_file(SAMPLES / "gptq-4-v2/model.safetensors")
    changes = {part: stored[f"{QUERIES}.{part}"].repeat(4, 1) for part in ("scales", "qzeros")}
    folder = edited("gptq-4-v2", tmp_path, changes | {"g_idx": torch.arange(64, dtype=torch.int32) // 16})
    assert_close(*compare(folder), atol=0.08, rtol=0)


def test_the_quantize_option_only_ever_makes_weights_smaller():
    ours, theirs = compare(SAMPLES / "w8a8", quantize="int4")
    assert 0.02 < (ours - theirs).abs().mean() < 0.5
    assert_close(*compare(SAMPLES / "awq", quantize="int8"), atol=0.08, rtol=0)


def compressed(**weights):
    groups = {"all": {"weights": {"num_bits": 8} | weights}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}


def rotations(*locations):
    return {"transform_config": {"config_groups": {"R1": {"apply": [{"location": at} for at in locations]}}}}


def test_rotations_that_are_part_of_the_weights_need_nothing(tmp_path):
    folder = edited("mxfp4", tmp_path, {})
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_config(folder, quantization_config=config | rotations("weight_input", "weight_output"))
    assert torch.equal(compare(folder)[0], compare(SAMPLES / "mxfp4")[0])


@pytest.mark.parametrize("name", ["modelopt-nvfp4", "modelopt-mixed"])
def test_modelopt_may_describe_a_checkpoint_in_its_own_file_only(name, tmp_path):
    folder = edited(name, tmp_path, {})
    edit_config(folder, quantization_config=None)
    assert torch.equal(compare(folder)[0], compare(SAMPLES / name)[0])


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes.*awq, gptq"),
        ({"quant_method": "awq", "bits": 4, "version": "GEMV"}, "gemv"),
        ({"quant_method": "gptq", "bits": 3}, "bits=3"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*down": {"bits": 2}}}, "bits=2"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "gptq", "bits": 4, "group_size": "wide"}, "not valid"),
        (compressed(type="float", num_bits=4), "format='pack-quantized'"),
        (compressed(type="float", num_bits=6) | {"format": "mxfp6-pack-quantized"}, "mxfp6"),
        (compressed() | {"format": "mixed-precision"}, "mixed-precision"),
        (compressed() | rotations("weight_input", "input"), "location='input'"),
        ({"quant_algo": "NVFP4_AWQ"}, "nvfp4_awq"),
        (
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "W4A16_AWQ"}}},
            "w4a16_awq",
        ),
        ({"quant_method": "modelopt"}, "not valid"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        ("awq", "not valid"),
    ],
)
def test_other_schemes_are_refused_from_the_config_alone(tmp_path, config, cause):
    shutil.copy(SAMPLES / "awq/config.json", tmp_path)
    edit_config(tmp_path, quantization_config=config)
    with pytest.raises(ModelError, match=cause):
        Checkpoint.open(tmp_path)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("awq", {"qzeros": None}, "no tensor.*qzeros"),
        ("awq", {"scales": torch.ones(1, 1)}, "do not fit"),
        ("awq", {"scales": torch.full((1, 64), torch.nan)}, "damaged"),
        ("awq", {"qweight": torch.ones(64, 8)}, "do not fit"),
        ("gptq-8", {"g_idx": torch.full((64,), 5)}, "do not fit"),
        ("gptq-8", {"bias": torch.ones(64)}, "config does not"),
        ("fp8-channel", {"weight_scale": None}, "float8"),
        ("fp8-block", {"weight_scale_inv": torch.ones(5, 3)}, "do not fit"),
        ("fp8-block", {"weight_scale_inv": torch.ones(2, 1, dtype=torch.int32)}, "scales are torch.int32"),
        ("fp8-block", {"weight_scale_2": torch.ones(())}, "cannot have a weight_scale_2"),
        ("mxfp4", {"weight_scale": torch.full((64, 2), 255, dtype=torch.uint8)}, "damaged"),
        ("mxfp4", {"weight_scale": torch.ones(64, 4, dtype=torch.uint8)}, "scales of shape"),
        ("mxfp4", {"weight_scale": torch.ones(64, 2)}, "neither MXFP4 nor NVFP4"),
        ("modelopt-nvfp4", {"weight_scale_2": None}, "no global scale"),
        ("modelopt-nvfp4", {"weight_scale_2": torch.tensor(torch.inf)}, "damaged"),
        ("modelopt-nvfp4", {"pre_quant_scale": torch.ones(64)}, "config does not"),
    ],
)
def test_a_damaged_layer_is_named(tmp_path, name, changes, cause):
    with pytest.raises(ModelError, match=cause) as caught:
        load(edited(name, tmp_path, changes), device="cpu", threads=1)
    assert QUERIES in str(caught.value)
