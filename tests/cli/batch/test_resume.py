"""Resuming and refusing to, with the commands run in this process."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import forkwright as fw
from forkwright.cli import app
from forkwright.hub.digests import file_digest

APP = """
import forkwright as fw
import resumed_helper

@fw.program
def double(s, number: int):
    return str(number * 2).rjust(200)
"""
DOUBLE = "run app.py --input in.csv --output out.jsonl"
EXTRACT = "extract --schema schema.json --input notes.csv --output out.jsonl"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("app.py").write_text(APP)
    Path("resumed_helper.py").touch()
    Path("in.csv").write_text("number\n" + "".join(f"{number}\n" for number in range(10)))
    yield
    sys.modules.pop("resumed_helper", None)


def forkwright(*commands):
    return CliRunner().invoke(app, " ".join(commands).split(), catch_exceptions=False).stderr


def values():
    return [json.loads(line)["value"] for line in Path("out.jsonl").read_text().splitlines()]


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.suffix != ".pyc"}


def refused(complaint, *commands):
    before = files()
    with pytest.raises(fw.InputError, match=complaint):
        forkwright(*commands)
    assert {path: data for path, data in files().items() if data or path in before} == before


def interrupt():
    Path("out.jsonl").write_bytes(Path("out.jsonl").read_bytes()[:500])


@pytest.mark.parametrize(
    "change",
    [
        "--max-tokens 5",
        "--quantize int8",
        "--kv-cache-dtype int8",
        "--max-context 99",
        "--grammar-engine xgrammar",
        "--decimal-mark ,",
        "--header-row 2",
    ],
)
def test_a_flag_that_can_change_results_is_refused(local, change):
    Path("in.csv").write_text("number\nnumber \n1\n2\n3\n")
    forkwright(DOUBLE, local)
    interrupt()
    refused(f"another {change.split()[0]}", DOUBLE, local, change)


@pytest.mark.parametrize(
    ("path", "name"), [("model/model.safetensors", "model"), ("resumed_helper.py", "module")]
)
def test_a_changed_file_is_refused(local, path, name):
    forkwright(DOUBLE, local)
    interrupt()
    Path(path).write_text("# Changed.")
    refused(f"another {name}", DOUBLE, local)


def test_what_cannot_change_results_may_differ(local):
    forkwright(DOUBLE, local)
    interrupt()
    Path("model").rename("moved")
    others = "--threads 1 --concurrency 2 --kv-cache-tokens 64 --no-prefix-cache --timeout 99 --header-row 1"
    assert "Resuming after row 2" in forkwright(DOUBLE, "--model moved --device cpu", others)
    assert list(map(int, values())) == list(range(0, 20, 2))


@pytest.mark.parametrize("name", ["model", "--quantize"])
def test_another_engine_behind_the_url_is_refused(server_url, name):
    forkwright(DOUBLE, "--url", server_url)
    manifest = json.loads(Path("out.jsonl.resume").read_text())
    manifest["job"][name] = "int8"
    Path("out.jsonl.resume").write_text(json.dumps(manifest))
    refused(f"another {name}", DOUBLE, "--url", server_url)


def test_a_stored_run_of_version_2_resumes(local):
    """The files are as version 2 wrote them, and must open in every later one."""
    shutil.copytree(Path(__file__).with_name("version_2"), ".", dirs_exist_ok=True)
    refused(r"another --max-tokens \(1024\)", EXTRACT, local, "--max-tokens 9")
    forkwright(EXTRACT, local)
    stored, added = values()
    assert (stored, list(added)) == ({"is_late": True}, ["is_late"])


def test_a_run_of_version_1_that_took_a_row_for_the_header_is_not_continued(server_url):
    shutil.copytree(Path(__file__).with_name("version_1"), ".", dirs_exist_ok=True)
    Path("notes.csv").write_text("id,channel,message\n1,chat,Hi\n2,text,Yo\n3,chat,Late\n4,chat,Early\n")
    manifest = json.loads(Path("out.jsonl.resume").read_text())
    manifest["job"]["input"] = file_digest(Path("notes.csv"))
    Path("out.jsonl.resume").write_text(json.dumps(manifest))
    refused("header on line 3", EXTRACT, "--url", server_url)


def test_extract_adds_no_key_that_the_schema_does_not_declare(local, puppet):
    Path("notes.csv").write_text("text\nIt is late.")
    parcel = {"properties": {"is_late": {"type": "boolean"}}}
    Path("schema.json").write_text(json.dumps({"type": "object", "properties": {"parcel": parcel}}))
    puppet.say('{"parcel": {"is_late": true, "type": 1}, "required": ["parcel"]}')
    forkwright(EXTRACT, local)
    assert values() == [{"parcel": {"is_late": True}}]


@pytest.mark.parametrize(
    "command",
    [
        f"{DOUBLE} --trace in.csv",
        f"{DOUBLE} --trace model/../out.jsonl",
        f"{DOUBLE} --trace out.jsonl.resume",
        f"{DOUBLE} --trace hard_link",
        f"{DOUBLE} --trace dangling_link",
        f"{DOUBLE} --trace resumed_helper.py",
        f"{DOUBLE} --trace model/model.safetensors",
        "run app.py --trace app.py",
        "run app.py --input in.csv --output app.py --overwrite",
        "run app.py --input out.resume --output out",
        f"{EXTRACT} --trace schema.json",
    ],
)
def test_no_two_paths_name_the_same_file(local, command):
    Path("schema.json").write_text("{}")
    os.link("in.csv", "hard_link")
    os.symlink("out.jsonl", "dangling_link")
    shutil.copy("in.csv", "out.resume")
    refused("would overwrite", command, local)


def test_overwrite_keeps_the_old_output_until_the_run_starts(server_url):
    Path("out.jsonl").write_text("old")
    Path("schema.json").write_text('{"type": "text"}')
    Path("notes.csv").write_text("text\nHi")
    refused("/type", EXTRACT, "--overwrite --url", server_url)


@pytest.mark.parametrize(("limit", "name"), [(100, "out.jsonl.resume"), (1500, "out.jsonl")])
def test_a_run_resumes_after_a_full_disk(server_url, limit, name):
    script = (
        f"import resource as r, forkwright.cli as c; r.setrlimit(r.RLIMIT_FSIZE, ({limit},) * 2); c.main()"
    )
    command = [sys.executable, "-B", "-c", script, *DOUBLE.split(), "--url", server_url]
    outcome = subprocess.run(command, capture_output=True, text=True)
    assert outcome.stderr.splitlines()[-1] == f"forkwright: Cannot write {name}: File too large"
    assert (outcome.returncode, "Traceback" in outcome.stderr) == (1, False)
    assert list(map(int, values())) == list(range(0, limit // 223 * 2, 2))
    forkwright(DOUBLE, "--url", server_url)
    assert list(map(int, values())) == list(range(0, 20, 2))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_device_for_the_trace_or_stdout_gets_one_line(server_url):
    with pytest.raises(fw.InputError, match="Cannot write /dev/full: No space"):
        forkwright(DOUBLE, "--trace /dev/full --url", server_url)
    forkwright(DOUBLE, "--url", server_url)
    assert list(map(int, values())) == list(range(0, 20, 2))
    command = [sys.executable, "-m", "forkwright", "run", "app.py", "--args", '{"number": 1}']
    with open("/dev/full", "w") as full:
        outcome = subprocess.run(
            [*command, "--url", server_url], stdout=full, stderr=subprocess.PIPE, text=True
        )
    assert outcome.stderr == "forkwright: Cannot write the output: No space left on device\n"
