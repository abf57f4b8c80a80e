"""Ways to name and stack quantized tensors. transformers and the `gguf` package say what they stand for."""

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from forkwright.hub.gguf import TensorEntry
from forkwright.kernels.quantization import dense
from forkwright.protocol.errors import ModelError
from forkwright.runtime.models.gguf.blocks import read_tensor
from forkwright.runtime.models.quantized.schemes import take_index
from forkwright.runtime.models.weights import read_weights
from tests.kernels.support import random

FP8 = {"quant_method": "fp8", "weight_block_size": [32, 32]}
STACK = "any.prefix.experts.gate_up_proj"


def octets(*shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8, generator=torch.manual_seed(len(shape)))


def fp8(*shape):
    return random(*shape).to(torch.float8_e4m3fn)


def theirs(weight, scales):
    return Fp8Dequantize(None)._dequantize_one(weight, scales, torch.float32)


def assert_rounded(ours, expected):
    assert (ours - expected).norm() < 0.008 * expected.norm()


@pytest.fixture
def stored(tmp_path):
    def read(tensors, config=None, **fields):
        save_file({name: each.contiguous() for name, each in tensors.items()}, tmp_path / "file")
        index = take_index(str(tmp_path), fields | {"quantization_config": config})
        return read_weights([tmp_path / "file"], index)

    return read


def test_gpt_oss_experts_are_separate_layers_that_stay_in_four_bits(stored):
    blocks, scales, bias = octets(3, 80, 2, 16), octets(3, 80, 2, low=60, high=190), random(3, 80)
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT
    tensors = {f"{STACK}_blocks": blocks, f"{STACK}_scales": scales, f"{STACK}_bias": bias}
    with stored(tensors, {"quant_method": "mxfp4"}, model_type="gpt_oss") as weights:
        assert torch.equal(weights.take(f"{STACK}_bias", 3, 80), bias)
        for expert in range(3):
            for first, name in enumerate(("gate_proj", "up_proj")):
                weight = weights.projection(f"any.prefix.experts.{expert}.{name}", 40, 64, bias=False).weight
                assert weight.fp4 == "mxfp4"
                assert torch.equal(dense(weight), expected[expert, first::2])


def test_alternating_outputs_that_share_their_scales_are_refused(stored):
    tensors = {STACK: fp8(1, 64, 64), f"{STACK}_scale_inv": torch.ones(1, 2, 2)}
    with pytest.raises(ModelError, match="alternate"), stored(tensors, FP8, model_type="gpt_oss") as weights:
        weights.take("any.prefix.experts.0.gate_proj.weight", 32, 64)


@pytest.mark.parametrize("model_type", ["llama4", "other"])
def test_modelopt_stacks_have_a_global_scale_for_each_expert(stored, model_type):
    pairs, scales, second = octets(3, 40, 32), fp8(3, 40, 4), torch.tensor([1e-6, 1.0, 30.0])
    parts = [pairs, scales, theirs(pairs.view(torch.int8), scales) * second[:, None, None]]
    pairs, scales, expected = (part.mT if model_type == "llama4" else part for part in parts)
    tensors = {"": pairs, "_weight_scale": scales, "_weight_scale_2": second, "_input_scale": torch.ones(())}
    named = {STACK + suffix: each for suffix, each in tensors.items()}
    with stored(named, {"quant_algo": "NVFP4"}, model_type=model_type) as weights:
        assert_close(weights.take(STACK, *expected.shape), expected, atol=0, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "scale", "grid"),
    [
        (STACK, "_scale_inv", (2, 3)),
        (STACK, "_scale_inv", (1, 1)),
        ("moe.input_linear.weight", "_scale", (64, 1)),
    ],
)
def test_a_stack_is_read_whole_or_as_quantized_matrices(stored, name, scale, grid):
    weight, scales = fp8(3, 64, 96), random(3, *grid).exp()
    with stored({name: weight, name + scale: scales}, FP8) as weights:
        whole = weights.take(name, 3, 64, 96)
    with stored({name: weight, name + scale: scales}, FP8) as weights:
        matrices = list(weights.stack(name, 3, 64, 96))
    assert_rounded(whole, theirs(weight, scales))
    assert [each.bits for each in matrices] == [8] * 3
    assert torch.equal(torch.stack([dense(each) for each in matrices]), whole)


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({STACK: fp8(3, 32, 32), f"{STACK}_scale_inv": torch.ones(4, 1, 1)}, "3 experts have"),
        ({STACK: fp8(3, 32, 32), f"{STACK}_scale_inv": torch.full((3, 1, 1), torch.nan)}, "damaged"),
        ({f"{STACK}_scales": octets(3, 32, 1)}, "no stack"),
    ],
)
def test_a_damaged_stack_is_named(stored, tensors, cause):
    with pytest.raises(ModelError, match=cause) as caught, stored(tensors, FP8) as weights:
        weights.take(STACK, 3, 32, 32)
    assert STACK in str(caught.value)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e8m0fnu])
@pytest.mark.parametrize("name", ["scale", "weight_scale_inv"])
def test_fp8_checkpoints_may_have_exponents_for_scales_and_fp4_layers(stored, name, dtype):
    layers = {"a": (fp8(64, 64), (2, 2)), "b": (octets(64, 32).view(torch.int8), (64, 2))}
    tensors = {"norm.weight": random(8), "norm.scale": random(8)}
    for layer, (weight, grid) in layers.items():
        tensors |= {
            f"{layer}.weight": weight,
            f"{layer}.{name}": octets(*grid, low=120, high=130).view(dtype),
        }
    with stored(tensors, text_config={"quantization_config": FP8}) as weights:
        for layer, (weight, _) in layers.items():
            assert_rounded(
                weights.take(f"{layer}.weight", 64, 64), theirs(weight, tensors[f"{layer}.{name}"])
            )
        for unquantized in ("norm.weight", "norm.scale"):
            assert torch.equal(weights.take(unquantized, 8), tensors[unquantized])


def test_modelopt_blocks_have_scales_with_four_axes(stored):
    weight, scales = fp8(256, 384), random(2, 3).exp()
    tensors = {"a.weight": weight, "a.weight_scale": scales[:, None, :, None]}
    with stored(tensors, {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}) as weights:
        assert_rounded(weights.take("a.weight", 256, 384), theirs(weight, scales))


def test_blocks_that_follow_attention_heads_are_refused(stored):
    with pytest.raises(ModelError, match="by attention head"):
        stored({}, FP8, model_type="mimo_v2_flash")


@pytest.mark.parametrize(("name", "scales"), [("MXFP4", 1), ("NVFP4", 4)])
def test_gguf_blocks_stay_in_four_bits(tmp_path, name, scales):
    kind = gguf.GGMLQuantizationType[name]
    inputs, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = octets(40, 3, size).numpy()
    blocks[..., :scales] %= 127
    blocks.tofile(tmp_path / "file")
    entry = TensorEntry(path=tmp_path / "file", start=0, kind=kind, shape=(40, 3 * inputs))
    weight = read_tensor(entry)
    assert weight.fp4 == name.lower()
    assert np.array_equal(dense(weight), gguf.dequantize(blocks.reshape(40, -1), kind))
