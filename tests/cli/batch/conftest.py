from pathlib import Path

import pytest

from forkwright.cli.target import Target
from tests.puppet import puppet_runtime


@pytest.fixture(scope="module")
def puppet(tokenizer, tmp_path_factory):
    with puppet_runtime(tokenizer, tmp_path_factory.mktemp("puppet"), "assistant\n") as runtime:
        yield runtime


@pytest.fixture
def local(puppet, monkeypatch, tmp_path):
    """Flags for a model folder, in whose place the puppet runs."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(puppet, "close", lambda: None)
    monkeypatch.setattr(Target, "open", lambda self: puppet)
    Path("model").mkdir()
    Path("model/model.safetensors").write_text("weights")
    return "--model model --device cpu"
