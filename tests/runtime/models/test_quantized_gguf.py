"""The files in `quantized/` were written by llama.cpp's converter and llama-quantize: see tests/formats."""

import random
import struct
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from torch.testing import assert_close

import forkwright as fw
from forkwright.grammar import Compiler
from forkwright.hub import files
from forkwright.hub.gguf import TensorEntry, read_header
from forkwright.hub.tokenizer import load_tokenizer
from forkwright.kernels.quantization import dense
from forkwright.protocol.errors import ModelError
from forkwright.runtime.models import Checkpoint
from forkwright.runtime.models.gguf.blocks import read_tensor
from tests.formats.compare import compare
from tests.runtime.models.support import load

SAMPLES = Path(__file__).parent / "quantized"
CHAT = SAMPLES / "q4_k_m.gguf"
FAMILIES = sorted(set(SAMPLES.glob("*.gguf")) - {CHAT})


def patched(tmp_path, old, new, original=CHAT):
    assert old in original.read_bytes()
    (tmp_path / "model.gguf").write_bytes(original.read_bytes().replace(old, new))
    return tmp_path / "model.gguf"


@pytest.mark.parametrize("path", FAMILIES, ids=lambda path: path.stem)
def test_each_family_matches_the_model_that_it_was_converted_from(path):
    assert_close(*compare(path, kernels="reference"), atol=1e-3, rtol=0)


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
def test_a_file_of_mixed_types_matches_llama_cpp_which_rounds_activations_to_eight_bits(kernels):
    assert {"Q4_K", "Q5_0", "Q6_K"} <= {entry.kind.name for entry in read_header([CHAT]).tensors.values()}
    assert_close(*compare(CHAT, kernels=kernels), atol=0.1, rtol=0)


def test_llama_3s_frequencies_are_divided_as_the_file_says():
    path = SAMPLES / "llama.gguf"
    divisors = read_tensor(read_header([path]).tensors["rope_freqs.weight"])
    (rope,) = Checkpoint.open(path).architecture.ropes
    assert_close(rope.frequencies * divisors, 5e5 ** -torch.arange(0, 1, 0.25), atol=0, rtol=1e-5)


@pytest.mark.parametrize(
    ("names", "bits", "error"),
    [
        ("Q4_0 Q4_1", 4, 0),
        ("Q5_0 Q5_1", 5, 0),
        ("Q8_0", 8, 0),
        ("Q4_K", 4, 5e-4),
        ("Q5_K", 5, 5e-4),
        ("Q6_K", 6, 5e-4),
        ("Q2_K Q3_K IQ4_NL IQ4_XS IQ3_S", 8, 6e-3),
    ],
)
def test_each_type_matches_the_gguf_package(tmp_path, names, bits, error):
    for kind in (gguf.GGMLQuantizationType[name] for name in names.split()):
        width, size = gguf.GGML_QUANT_SIZES[kind]
        blocks = np.random.default_rng(0).integers(0, 256, (4000, size), np.uint8)
        with np.errstate(all="ignore"):
            peaks = abs(gguf.dequantize(blocks, kind)).max(1)
        blocks = blocks[(peaks > 0.1) & (peaks < 1000)][:64]
        blocks.tofile(tmp_path / "blocks")
        ours = read_tensor(TensorEntry(tmp_path / "blocks", kind, (16, 4 * width), 0))
        theirs = torch.from_numpy(gguf.dequantize(blocks, kind)).view(16, -1)
        assert ours.bits == bits
        assert (dense(ours) - theirs).norm() <= error * theirs.norm(), kind.name


def test_the_header_is_read_as_the_gguf_package_reads_it():
    theirs, ours = gguf.GGUFReader(CHAT), read_header([CHAT])
    assert ours.metadata == {
        key: field.contents() for key, field in theirs.fields.items() if key[:5] != "GGUF."
    }
    places = {tensor.name: (tensor.data_offset, tensor.n_bytes) for tensor in theirs.tensors}
    assert {name: (entry.start, entry.size) for name, entry in ours.tensors.items()} == places


def test_one_file_is_enough_for_a_chat_program():
    @fw.program
    def ask(s):
        s += fw.user("then 12?")
        s += fw.assistant(fw.gen("number", regex="[0-9]{3}"))
        return s.text()

    with fw.Runtime(CHAT, device="cpu", threads=1, kv_cache_tokens=256) as runtime:
        result = runtime.run(ask())
    assert (
        result.value
        == f"<|im_start|>user\nthen 12?<|im_end|><|im_start|>assistant\n{result['number']}<|im_end|>"
    )
    assert result["number"].isdigit()


def test_the_tokenizer_splits_as_the_file_names_and_ends_as_llama_cpp_does():
    tokenizer, config = load_tokenizer(str(CHAT))
    assert "12" in tokenizer.backend.get_vocab()
    assert tokenizer.backend.encode("the 12").tokens == ["the", "Ġ", "1", "2"]
    assert set(map(tokenizer.backend.id_to_token, config["eos_token_id"])) == {"<|endoftext|>", "<|im_end|>"}
    assert Compiler.for_model(str(CHAT)).regex("[0-9]+")


def test_a_hub_file_is_named_after_its_repository(monkeypatch):
    monkeypatch.setattr(files, "_download", lambda *place: {("owner/name", "q4/a.gguf"): CHAT}[place])
    assert Checkpoint.open("owner/name/q4/a.gguf").weight_files() == [CHAT]


def test_a_split_model_is_read_from_all_its_parts_and_a_missing_one_is_named(tmp_path):
    first, second = sorted(SAMPLES.glob("split/*.gguf"))
    (tmp_path / first.name).symlink_to(first)
    with pytest.raises(ModelError, match=second.name):
        Checkpoint.open(tmp_path / first.name)
    (tmp_path / second.name).symlink_to(second)
    (tmp_path / f"{first.name}.json").symlink_to(SAMPLES / "qwen3.gguf.json")
    assert_close(*compare(tmp_path / first.name, kernels="reference"), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"GGUF", b"GGML", "not a GGUF file"),
        (b"GGUF\3", b"GGUF\1", "version 1"),
        (b"llama", b"mamba", "mamba.*qwen2"),
        (b"llama.vocab_size", b"llama.clamp_size", "llama.clamp_size"),
        (b"llama.embedding_length", b"other.embedding_length", "hidden_size"),
        (b"smollm", b"falcon", "pre='falcon'"),
        (b"gpt2", b"bert", "model='bert'"),
        (b"attn_q.", b"attn_x.", "no tensor.*q_proj"),
        (struct.pack("<QQI", 256, 16, 12), struct.pack("<QQI", 256, 16, 24), "type I8"),
    ],
)
def test_what_cannot_be_run_is_named(tmp_path, old, new, cause):
    with pytest.raises(ModelError, match=cause):
        fw.Runtime(patched(tmp_path, old, new), device="cpu", threads=1, kv_cache_tokens=32)


@pytest.mark.parametrize("length", [4, 30, 2000, -40])
def test_a_truncated_file_is_named(tmp_path, length):
    (tmp_path / "cut.gguf").write_bytes(CHAT.read_bytes()[:length])
    with pytest.raises(ModelError, match=r"cut\.gguf.*truncated"):
        Checkpoint.open(tmp_path / "cut.gguf")


def test_no_damage_to_a_header_gives_any_other_kind_of_error(tmp_path):
    original, dice, refusals = SAMPLES / "mistral.gguf", random.Random(0), 0
    length = min(entry.start for entry in read_header([original]).tensors.values())
    for _ in range(150):
        data = bytearray(original.read_bytes())
        data[dice.randrange(length)] = dice.randrange(256)
        (tmp_path / "model.gguf").write_bytes(data)
        try:
            load(tmp_path / "model.gguf", 32, device="cpu", kernels="reference")
        except ModelError:
            refusals += 1
    assert refusals > 75
