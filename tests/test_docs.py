"""The manual's code and the examples run, on the small model."""

import json
import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import forkwright as fw
from forkwright.programs.client import Client

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture
def small_runtimes(runtime, monkeypatch, tmp_path):
    """A plain `fw.Runtime(model)` borrows the one that is loaded already. One with options is made anew."""
    real = fw.Runtime

    class Borrowed(Client):
        def close(self):
            pass

    monkeypatch.setattr(
        fw,
        "Runtime",
        lambda model, **options: real(model, **options) if options else Borrowed(runtime._backend),
    )
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
def test_code_blocks_run(page, small_runtimes):
    script = Path("page.py")
    script.write_text("\n".join(code_of(page)))
    assert runpy.run_path(str(script), run_name="__main__").keys() & {"fw", "Compiler"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_examples_run(example, small_runtimes, model_name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(example), model_name])
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out.strip()


def test_the_curl_example_runs(model_name):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = [ROOT / "examples/serve_with_curl.sh", model_name, str(port)]
    *_, order, chat = subprocess.check_output(
        command, env=os.environ | {"PATH": path}, text=True
    ).splitlines()
    assert set(json.loads(order)["value"]) == {"customer", "product", "quantity", "city"}
    assert json.loads(chat)["choices"][0]["message"]["content"] in ("yes", "no")
