"""The manual is up to date, and its code and the examples do what they say, on the small model."""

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
from docs import generate
from forkwright.programs.client import Client
from forkwright.programs.compiled.reading import read_compiled
from tests import pictures
from tests.serving import serving

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

# What each page and example prints. Sampled text varies by processor, so these check only its form.
NUMBER = r"[\d.e-]+"
STRING = r"""(?:'.*'|".*")"""
TICKET = rf"topic='(billing|shipping|other)' summary={STRING} urgency=[1-5]"
USAGE = r"Usage\(prompt_tokens=[1-9].*\)"
PRINTED = {
    "README.md": rf"score=[1-5] reason={STRING}\n",
    "agents.md": r"((?s:.*) \[\('stock', \{'item': .*\}, '(17|0)'\).*\]\n)?(?s:.+) \[\]\n",
    "batch.md": "",
    "gpu.md": "",  # Its block has its own assertion.
    "grammars.md": "type /properties/n/type\n",
    "programs.md": (
        rf"(tea|coffee) \{{'tea': {NUMBER}, 'coffee': {NUMBER}\}} {USAGE}\n"
        rf"(\([01],\) reason {STRING}\n){{2,}}(\(\) choice '(trains|planes)'\n)?"
    ),
    "remote.md": "",
    "sglang.md": rf"\[{STRING}, {STRING}\]\n",
    "structured-output.md": (
        rf"{TICKET}\n"
        rf"\[({STRING})?\] (True|False)\n"
        rf"(topic=.* urgency=None\n)+({TICKET}\n)+"
        rf"\{{'card': {NUMBER}, 'card lost': {NUMBER}, 'cash': {NUMBER}\}} {NUMBER}\n"
    ),
    "tutorial.md": (
        rf"product={STRING} quantity=\d+\n"
        r"\{'cost': .*, 'verdict': '(Yes|No)'\}\n[1-9]\d+ of \d+ prompt tokens were cached\n"
        r"(count_stock \{'item': .*\} -> .* in stock\n)+(?s:.+)"
    ),
    "values.md": r"vendor='Cobalt' due=datetime.date\(2025, 3, 14\) \(13, 19\)\n",
    "classification.py": r"((positive|negative|unsure) +\d+%  .+\n){3}",
    "extraction.py": rf"(customer={STRING} product={STRING} quantity=\d\d? city={STRING}\n){{2}}",
    "judge.py": r"\{'accuracy': [1-4]\.\d+, 'clarity': [1-4]\.\d+, 'politeness': [1-4]\.\d+\}\n",
    "receipts.py": r"shop=.* payment='(cash|card)'\n\d+% of the fields are right\n",
    "sqlite_agent.py": r"How much .*\n  (?s:.+)\nWhat is the status .*\n  (?s:.+)\n",
    "tree_of_thought.py": rf"(.*\n){{3}}{USAGE}\n",
    "voting.py": r"(\d{1,3}: [1-7] of 7 votes\n){1,7}",
}


ARGUMENTS = {"receipts.py": [pictures.MODEL, "1"]}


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


def assert_printed(path, capsys):
    assert path.name in PRINTED, f"Add what {path.name} prints to PRINTED"
    printed = capsys.readouterr().out
    assert re.fullmatch(PRINTED[path.name], printed), printed


def check_saved_trace(variables):
    page = Path("trace.html").read_text()
    assert "The capital of France is" in page
    assert "Paris" in page


def check_compiled_request(variables):
    body = json.loads(variables["body"])
    program = read_compiled(body["program"], 128)
    assert program.arguments["required"] == list(body["args"]) == ["essay"]
    assert "Judge its evidence." in variables["body"]


OTHER_CHECKS = {"batch.md": [check_saved_trace], "remote.md": [check_compiled_request]}


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
def test_code_blocks_produce_their_results(page, small_runtimes, capsys):
    script = Path("page.py")
    script.write_text("\n".join(code_of(page)))
    variables = runpy.run_path(str(script), run_name="__main__")
    assert_printed(page, capsys)
    for check in OTHER_CHECKS.get(page.name, ()):
        check(variables)


def test_the_tutorials_server_answers_its_request(model_name, tmp_path, monkeypatch):
    page = ROOT / "docs/tutorial.md"
    monkeypatch.chdir(tmp_path)
    for code in code_of(page):
        Path(code.split()[1]).write_text(code)
    *_, serve, request = re.findall(r"^```bash\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    with serving(model_name, *serve.split()[3:]) as (_, url):
        answer = subprocess.check_output(request.replace("http://127.0.0.1:8000", url), shell=True)
    assert json.loads(answer)["value"]["verdict"] in ("Yes", "No")


def test_the_manual_lists_every_page():
    listed = set(re.findall(r"\]\(([^)#]+)", (ROOT / "docs/README.md").read_text()))
    assert listed == {page.name for page in PAGES} - {"README.md"}


def test_generated_pages_are_up_to_date():
    stale = [path.name for path, text in generate.pages().items() if path.read_text(encoding="utf-8") != text]
    assert not stale, f"{', '.join(stale)} no longer match the source. Run: python docs/generate.py"


def test_every_public_name_has_a_docstring():
    reference = generate.Reference()
    reference.page()
    missing = ", ".join(reference.undocumented)
    assert not missing, f"Write docstrings for {missing}. Then run: python docs/generate.py"


def test_the_readmes_figures_stand_in_the_pages_that_they_link_to():
    def figures(text):
        return set(re.findall(r"\d+(?:[,.]\d+)*[×%M]?", re.sub(r"(?<=\d)\s+times", "×", text)))

    section = (ROOT / "README.md").read_text().partition("## Figures\n")[2].partition("\n## ")[0]
    assert figures(section)
    for item in section.split("\n- "):
        sources = "".join((ROOT / path).read_text() for path in re.findall(r"\]\(([^)#]+)", item))
        assert figures(item) <= figures(sources), item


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
def test_examples_print_their_results(example, small_runtimes, model_name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(example), *ARGUMENTS.get(example.name, [model_name])])
    runpy.run_path(str(example), run_name="__main__")
    assert_printed(example, capsys)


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
