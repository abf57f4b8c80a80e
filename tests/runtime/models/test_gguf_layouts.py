"""Quantized tensors are split and reordered as plain ones are, and keep their bits."""

from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch
from torch.testing import assert_close

from forkwright.kernels.interface import Activation, Scan
from forkwright.kernels.quantization import dense, quantize
from forkwright.protocol.errors import ModelError
from forkwright.runtime.models import Checkpoint
from forkwright.runtime.models.gguf.layouts import restore_mixer
from forkwright.runtime.models.layers.scan import ScanSpec
from tests.formats.gguf_files import write_gguf

SAMPLES = Path(__file__).parent / "quantized"
NVFP4 = gguf.GGMLQuantizationType.NVFP4


@pytest.mark.parametrize("head_size", [16, 64])
@pytest.mark.parametrize("name", ["in_proj_z.weight", "out_proj.weight"])
def test_quantized_value_heads_are_regrouped_exactly(name, head_size):
    size = 6 * head_size
    spec = ScanSpec("", Scan(2, 6, 8, head_size, is_delta_rule=True), size, 4, Activation.SILU)
    weight = quantize(torch.randn(size, size, generator=torch.Generator().manual_seed(0)), "int4")
    restored = restore_mixer(spec, name, weight, False)
    assert restored.bits == 4
    assert torch.equal(dense(restored), restore_mixer(spec, name, dense(weight), False))


def test_gpt_oss_experts_stay_in_four_bits():
    checkpoint = Checkpoint.open(SAMPLES / "gpt_oss.gguf")
    stored = checkpoint.index(checkpoint.weight_files())
    experts = [each.read() for name, each in stored.items() if ".experts." in name and "bias" not in name]
    assert [(weight.fp4, weight.bits) for weight in experts] == [("mxfp4", 4)] * 18


def index_nvfp4_experts(folder, scales):
    blocks = np.random.default_rng(0).integers(0, 120, (2, 4, 36), np.uint8)
    tensors = [
        SimpleNamespace(name=f"blk.0.ffn_gate_up_exps.{suffix}", data=data, tensor_type=kind)
        for suffix, data, kind in [
            ("weight", blocks, NVFP4),
            ("scale", np.float32(scales), None),
            ("input_scale", np.float32([5, 7]), None),
        ]
    ]
    path = write_gguf(folder / "a.gguf", {"general.architecture": "llama", "llama.block_count": 1}, tensors)
    return Checkpoint.open(SAMPLES / "mixtral.gguf").index([path]), gguf.dequantize(blocks, NVFP4)


def test_each_nvfp4_expert_gets_its_own_scale(tmp_path):
    stored, unscaled = index_nvfp4_experts(tmp_path, [0.5, 3])
    weight = stored["model.layers.0.mlp.experts.1.up_proj.weight"].read()
    assert (len(stored), weight.fp4) == (4, "nvfp4")
    assert_close(dense(weight), 3 * torch.from_numpy(unscaled[1, 2:]))


def test_too_few_nvfp4_scales_are_named(tmp_path):
    with pytest.raises(ModelError, match=r"ffn_gate_up_exps\.scale"):
        index_nvfp4_experts(tmp_path, [0.5])
