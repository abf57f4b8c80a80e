import subprocess
import sys

import pytest
import torch

from forkwright.runtime.models import Checkpoint, packed
from tests.runtime.models.families import tiny_model
from tests.runtime.models.support import SMALL_MODEL, edit_config, load, logprobs, save_tiny

TOKENS = list(range(40))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Of weights only: kernels stay in the tests' shared cache, so that none is compiled again."""
    own = packed.DiskCache(tmp_path / "cache", 10**9)
    monkeypatch.setattr(packed, "DiskCache", type("Own", (), {"from_environment": lambda: own}))
    return own.folder


@pytest.fixture
def packings(monkeypatch):
    calls, pack = [], packed._pack
    monkeypatch.setattr(packed, "_pack", lambda *arguments: calls.append(arguments) or pack(*arguments))
    return calls


def scores(model, **options):
    return logprobs(load(model, device="cpu", threads=1, **options), TOKENS)


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gemma4_text", "gpt_oss"])
def test_a_warm_start_gives_the_same_bits_with_other_sizes(tmp_path, cache, packings, family):
    tiny_model(family).save_pretrained(tmp_path)
    assert torch.equal(scores(tmp_path), scores(tmp_path, step_tokens=64, kv_cache_tokens=2048))
    assert len(packings) == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda folder: save_tiny(folder, torch.float16) and {},
        lambda folder: edit_config(folder, rms_norm_eps=0.5) or {},
        lambda folder: {"quantize": "int8"},
    ],
    ids=["weights", "config", "quantize"],
)
def test_what_changes_the_results_is_packed_again(tmp_path, cache, change):
    before = scores(save_tiny(tmp_path))
    assert not torch.equal(scores(tmp_path, **change(tmp_path)), before)


def test_a_config_that_is_edited_during_a_start_leaves_no_stale_entry(tmp_path, cache):
    checkpoint = Checkpoint.open(save_tiny(tmp_path))
    assert checkpoint.architecture
    edit_config(tmp_path, rms_norm_eps=0.5)
    packed._packed_model(checkpoint, None)
    assert not list(cache.glob("*"))


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:5],
        lambda data: data[: len(data) // 2],
        lambda data: data[:999] + bytes([data[999] ^ 1]) + data[1000:],
        lambda data: data[:-40] + bytes(40),
    ],
)
def test_a_damaged_entry_is_replaced(tmp_path, cache, packings, damage):
    expected = scores(save_tiny(tmp_path))
    (entry,) = cache.iterdir()
    data = entry.read_bytes()
    entry.unlink()
    entry.write_bytes(damage(data))
    for _ in range(2):
        assert torch.equal(scores(tmp_path), expected)
    assert len(packings) == 2


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path, cache, packings):
    cache.write_text("A file is in the folder's place.")
    assert torch.equal(scores(save_tiny(tmp_path)), scores(tmp_path))
    assert len(packings) == 2


def test_a_running_model_outlives_its_entry(tmp_path, cache):
    expected = scores(save_tiny(tmp_path))
    runner = load(tmp_path, device="cpu", threads=1)
    next(cache.iterdir()).unlink()
    assert torch.equal(logprobs(runner, TOKENS), expected)


PROGRAM = """
import sys
import forkwright as fw

@fw.program
def ask(s):
    s += fw.user("Is water wet?")
    s += fw.assistant(fw.gen("answer", schema=bool))

with fw.Runtime(sys.argv[1], device="cpu", kv_cache_tokens=256) as runtime:
    print(type(runtime.run(ask())["answer"]).__name__, sorted({"torch", "transformers"} & set(sys.modules)))
"""


def test_a_warm_start_imports_neither_torch_nor_transformers(shared_runtime):
    command = [sys.executable, "-c", PROGRAM, SMALL_MODEL]
    subprocess.run(command, capture_output=True, check=True)
    assert subprocess.run(command, capture_output=True, text=True).stdout == "bool []\n"
