import hashlib
import shutil

import httpx
import pytest

from forkwright.cli.fingerprint import fingerprint, result_flags
from forkwright.hub.digests import model_files
from forkwright.runtime.options import RuntimeOptions

DEFAULTS = RuntimeOptions(device="cpu")


def test_a_server_reports_the_fingerprint_of_the_same_engine_in_process(server_url, model_name):
    (card,) = httpx.get(f"{server_url}/v1/models").json()["data"]
    assert card["fingerprint"] == fingerprint(model_name, DEFAULTS)
    assert {"model.safetensors", "tokenizer.json"} < {file.name for file in model_files(model_name)}


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "chat_template.jinja"])
def test_a_model_is_known_by_the_content_of_its_files(tmp_path, name):
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / name).write_text("1")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    (tmp_path / "b" / "README.md").write_text("A copy.")
    original = fingerprint(f"{tmp_path}/a", DEFAULTS)
    assert fingerprint(f"{tmp_path}/b", DEFAULTS) == original
    (tmp_path / "a" / name).write_text("2")
    assert fingerprint(f"{tmp_path}/a", DEFAULTS) != original


def test_a_large_file_is_read_only_once_until_it_changes(tmp_path, monkeypatch):
    reads = []
    monkeypatch.setattr(
        hashlib, "file_digest", lambda file, _: reads.append(1) or hashlib.sha256(file.read())
    )
    (path := tmp_path / "model.gguf").write_bytes(bytes(2**22))
    original = fingerprint(str(path), DEFAULTS)
    assert (fingerprint(str(path), DEFAULTS), len(reads)) == (original, 1)
    path.write_bytes(bytes(2**22 + 1))
    assert fingerprint(str(path), DEFAULTS) != original


def test_older_tokenizer_files_count_only_without_tokenizer_json(tmp_path):
    (tmp_path / "vocab.json").touch()
    assert model_files(str(tmp_path)) == [tmp_path / "vocab.json"]
    (tmp_path / "tokenizer.json").touch()
    assert model_files(str(tmp_path)) == [tmp_path / "tokenizer.json"]


def test_only_options_that_can_change_a_result_count():
    faster = RuntimeOptions(device="cpu", kernels="cpu", threads=1, kv_cache_tokens=64, draft="none")
    assert result_flags(faster) == {
        "--device": "cpu",
        "--kernels": "cpu",
        "--dtype": None,
        "--quantize": None,
        "--activations": "int8",
        "--kv-cache-dtype": None,
        "--max-context": None,
        "--max-image-side": None,
        "--sequence-parallel": 1,
        "--fast-forward": True,
        "--embedding-model": "sentence-transformers/all-MiniLM-L6-v2",
        "--grammar-engine": "auto",
        "--tensor-parallel": 1,
    }
