import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from forkwright.hub import files
from forkwright.hub import tokenizer as loading
from forkwright.hub.disk_cache import FOLDER_VARIABLE
from forkwright.hub.tokenizer import load_tokenizer
from forkwright.hub.tokenizer_data import TokenizerData
from tests.runtime.text.tiny_tokenizers import byte_level, sentencepiece

TEXTS = ["Hello the island", "  two\n\nlines ", "é🦔 12345", "<s>yes</s> no<|end|> x", "<|im_end|>\n", ""]
COMMIT = "a" * 40


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def builds(cache, monkeypatch):
    """The models for which transformers was asked."""
    models, build = [], loading._build
    monkeypatch.setattr(loading, "_build", lambda model: models.append(model) or build(model))
    return models


@pytest.fixture
def folder(tmp_path):
    byte_level("{{ messages }}").save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def repository(folder, tmp_path, monkeypatch):
    """`owner/name` in a hub cache of its own, with no hub to ask."""
    repository = tmp_path / "hub" / "models--owner--name"
    shutil.copytree(folder, repository / "snapshots" / COMMIT)
    (repository / "snapshots" / COMMIT / "config.json").write_text('{"model_type": "llama"}')
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return repository


def mark_absent(repository, name):
    (repository / ".no_exist" / COMMIT).mkdir(parents=True, exist_ok=True)
    (repository / ".no_exist" / COMMIT / name).touch()


def test_a_stored_tokenizer_gives_transformers_ids(model_name, tokenizer, builds):
    built, stored = load_tokenizer(model_name), load_tokenizer(model_name)
    assert builds == [model_name]
    assert stored == built
    assert [stored[0].backend.encode(text).ids for text in TEXTS] == list(map(tokenizer.encode, TEXTS))


@pytest.mark.parametrize("space_goes", ["first", "always", "never"])
def test_the_continuation_encoder_is_the_tokenizer_without_a_leading_space(space_goes):
    data = TokenizerData.of(sentencepiece(None, space_goes))
    stages = {name: json.loads(data.continuation_stages)[name] for name in ("normalizer", "pre_tokenizer")}
    whole = Tokenizer.from_str(json.dumps(json.loads(data.description) | stages | {"post_processor": None}))
    whole.encode_special_tokens = True
    encoder = data.continuation_encoder(data.added_tokens)
    assert encoder.get_added_tokens_decoder() == whole.get_added_tokens_decoder()
    assert [encoder.encode(text).ids for text in TEXTS] == [whole.encode(text).ids for text in TEXTS]
    assert encoder.encode("Hello").tokens == ["Hello"]


def test_a_changed_added_or_removed_file_is_noticed_but_new_weights_are_not(folder, builds):
    def load():
        tokenizer, config = load_tokenizer(str(folder))
        assert tokenizer.chat_template == AutoTokenizer.from_pretrained(folder).chat_template
        return config.get("temperature"), len(builds)

    assert load() == (None, 1)
    (folder / "model.safetensors").touch()
    assert load() == (None, 1)
    (folder / "chat_template.jinja").write_text("changed")
    assert load() == (None, 2)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("added")
    assert load() == (None, 3)
    (folder / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.5}')
    assert load() == load() == (0.5, 4)
    (folder / "generation_config.json").unlink()
    assert load() == (None, 4)


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], bytes.swapcase])
def test_a_damaged_entry_is_built_again(folder, cache, builds, damage):
    built = load_tokenizer(str(folder))
    (entry,) = cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert load_tokenizer(str(folder)) == load_tokenizer(str(folder)) == built
    assert len(builds) == 2


def test_a_cache_that_cannot_be_written_is_done_without(folder, cache, builds):
    cache.write_text("a file")
    assert load_tokenizer(str(folder)) == load_tokenizer(str(folder))
    assert len(builds) == 2


def test_the_hubs_cache_is_read_as_its_client_reads_it(repository, monkeypatch):
    asked = []
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda *place, revision: asked.append(revision) or "new"
    )
    mark_absent(repository, "absent.json")
    mark_absent(repository, "a.gguf")
    cached = huggingface_hub.try_to_load_from_cache
    assert files.find_file("owner/name", "tokenizer.json") == Path(cached("owner/name", "tokenizer.json"))
    assert cached("owner/name", "absent.json") is huggingface_hub._CACHED_NO_EXIST
    assert files.find_file("owner/name", "absent.json") is None
    assert asked == []
    for model, file in [("owner/name", "other.json"), ("owner/name", "a.gguf"), ("owner--name", "a.json")]:
        assert files.find_file(model, file) == Path("new")
    assert asked == [COMMIT, None, None]


def test_a_tokenizer_is_not_stored_while_one_of_its_files_may_have_failed_to_download(
    repository, builds, monkeypatch
):
    monkeypatch.setattr("forkwright.hub.tokenizer.constants", SimpleNamespace(HF_HUB_OFFLINE=False))
    for _ in range(2):
        load_tokenizer("owner/name")
    mark_absent(repository, "generation_config.json")
    for _ in range(2):
        load_tokenizer("owner/name")
    assert len(builds) == 3
