"""What a runtime would choose on a GPU, with torch's device queries mocked."""

import pytest
import torch

import forkwright as fw
from forkwright.kernels.interface import CacheShape, KvGroups
from forkwright.kernels.triton.backend import TritonKernels, TritonOptions
from forkwright.runtime.models import Checkpoint, devices, torch_loading
from forkwright.runtime.options import RunnerOptions
from tests.runtime.models.support import load, save_tiny

GPU = torch.device("cuda", 0)


@pytest.mark.parametrize(("capability", "back_end"), [((8, 0), "triton"), ((7, 5), "reference")])
def test_a_gpu_gets_triton_if_it_is_new_enough(monkeypatch, capability, back_end):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert devices._back_end(GPU, None) == back_end


@pytest.mark.parametrize("device", ["mps", "xpu"])
def test_other_devices_get_the_reference(device):
    assert devices._back_end(torch.device(device), None) == "reference"


@pytest.mark.parametrize(
    ("stored", "used"), [(torch.float16, torch.float16), (torch.float32, torch.bfloat16)]
)
def test_the_type_follows_the_checkpoint(tmp_path, stored, used):
    assert torch_loading._dtype(Checkpoint.open(save_tiny(tmp_path, stored)), GPU, RunnerOptions()) == used


def test_the_pool_leaves_room_for_a_step(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)
    monkeypatch.setattr(torch.accelerator, "get_memory_info", lambda device: (8 * 2**30, 24 * 2**30))
    kernels = TritonKernels(
        KvGroups(CacheShape(32, 8, 128)), 32, TritonOptions(torch.device("cpu"), torch.bfloat16, 2048)
    )
    layout = torch_loading._cache_layout(kernels, 0, GPU, RunnerOptions(), 1.0)
    pool = layout.pages.full * layout.page_bytes.full
    assert 5 * 2**30 < pool < 8 * 2**30 - kernels.working_bytes
    with pytest.raises(fw.InputError, match="kv_cache_tokens"):
        torch_loading._cache_layout(kernels, 0, GPU, RunnerOptions(kv_cache_tokens=65536), 1.0)


@pytest.mark.parametrize("options", [{"kernels": "triton"}, {"kv_cache_dtype": "fp8"}, {"dtype": "float16"}])
def test_what_needs_a_gpu_is_refused_on_the_cpu(tmp_path, options):
    with pytest.raises(fw.InputError, match=next(iter(options))):
        load(save_tiny(tmp_path), device="cpu", **options)
