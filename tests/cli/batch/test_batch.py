import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import forkwright as fw
from forkwright.cli.batch.batch import BatchJob
from forkwright.cli.batch.binding.binder import ByName
from forkwright.cli.batch.readers.input_file import InputFile
from forkwright.programs.interface import ProgramInterface
from tests.polling import eventually
from tests.puppet import puppet_runtime

APP = """
import os, time
import forkwright as fw

@fw.program
def digit(s, number: int):
    while number >= 6 and os.environ.get("STALL"):
        time.sleep(1)
    s += f"{12 // number} and " + fw.gen("digit", regex="[0-9]")
    return {"number": number, "digit": s["digit"]}

@fw.program
def other(s, number: int): ...
"""


@pytest.fixture
def forkwright(server_url, tmp_path):
    (tmp_path / "app.py").write_text(APP)
    (tmp_path / "in.csv").write_text("number\n1\n0\nmany\n" + "".join(f"{n}\n" for n in range(4, 11)))

    def start(*arguments, env=None):
        command = [sys.executable, "-m", "forkwright", *arguments, "--url", server_url]
        return subprocess.Popen(
            command, cwd=tmp_path, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )

    return start


def finish(process):
    out, err = process.communicate(timeout=120)
    assert "Traceback" not in err
    return process.returncode, out + err


def records(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


DIGITS = ("run", "app.py:digit", "--input", "in.csv", "--seed", "1", "--output")


@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGINT])
def test_a_batch_resumes_with_no_row_lost_or_repeated(forkwright, tmp_path, stop_signal, monkeypatch):
    output = tmp_path / "out.jsonl"
    with monkeypatch.context() as patch:
        patch.setenv("STALL", "1")
        stalled = forkwright(*DIGITS, "out.jsonl")

    def has_five_rows():
        assert stalled.poll() is None
        return output.exists() and output.read_bytes().count(b"\n") >= 5

    eventually(has_five_rows)
    assert "Another run" in finish(forkwright(*DIGITS, "out.jsonl"))[1]
    stalled.send_signal(stop_signal)
    code, printed = finish(stalled)
    assert code != 0
    assert ("Stopped after row 5 of 10" in printed) == (stop_signal == signal.SIGINT)
    output.write_bytes(output.read_bytes() + b'{"row": 6, "val')
    assert "Resuming after row 5" in finish(forkwright(*DIGITS, "out.jsonl"))[1]
    assert finish(forkwright(*DIGITS, "whole.jsonl"))[0] == 0
    assert records(output) == records(tmp_path / "whole.jsonl")
    assert [record["row"] for record in records(output)] == list(range(1, 11))
    assert [record.get("line") for record in records(output)[:4]] == [None, 3, 4, None]


def test_stored_output_resumes_only_for_its_own_job(forkwright, tmp_path):
    """The files are as version 1 wrote them, and must open in every later one."""
    shutil.copytree(Path(__file__).with_name("version_1"), tmp_path, dirs_exist_ok=True)
    command = ("extract", "--schema", "schema.json", "--input", "notes.csv", "--output", "out.jsonl")
    stored = records(tmp_path / "out.jsonl")
    code, printed = finish(forkwright("run", "app.py:other", "--input", "in.csv", "--output", "out.jsonl"))
    assert code == 1
    assert "another program" in printed
    assert "and input" in printed
    assert finish(forkwright(*command, "--trace", "trace.html"))[0] == 0
    first, second = records(tmp_path / "out.jsonl")
    assert ([first], second["row"], list(second["value"])) == (stored, 2, ["is_late"])
    assert "Row 2" in (tmp_path / "trace.html").read_text()


def test_a_program_runs_once_without_an_input(forkwright):
    code, printed = finish(forkwright("run", "app.py:digit", "--args", '{"number": 3}'))
    assert (code, json.loads(printed)["number"]) == (0, 3)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("run app.py:digit --input app.py --output out.jsonl", "no field 'number'"),
        ("run app.py:digit --input in.csv --output bad.json", "no readable bad.json.resume"),
        ("run app.py:digit --input in.csv --output in.csv --overwrite", "would overwrite"),
        ("run app.py:digit --input in.csv --output /dev/null", "must be a file"),
        ('run app.py:digit --args {"number":0}', "ZeroDivisionError"),
        ("extract --schema bad.json --input in.csv --output out.jsonl", "/type"),
    ],
)
def test_a_mistake_gets_one_line(forkwright, tmp_path, arguments, complaint):
    (tmp_path / "bad.json").write_text('{"type": "text"}')
    code, printed = finish(forkwright(*arguments.split()))
    assert (code, printed.count("\n")) == (1, 1)
    assert complaint in printed
    assert (tmp_path / "app.py").read_text() == APP


def test_a_stopped_engine_ends_the_batch_and_marks_no_row_as_failed(tokenizer, tmp_path):
    runtime = puppet_runtime(tokenizer, tmp_path / "model", "")

    @fw.program
    def fatal(s, number: int):
        if number == 2:
            runtime.close()
        return s.text()

    (tmp_path / "in.csv").write_text("number\n1\n2\n3\n")
    binder, output = ByName(ProgramInterface(fatal), {}), tmp_path / "out.jsonl"
    source = InputFile(tmp_path / "in.csv", None, binder.wanted)
    plain = {"job": {}, "overwrite": False, "concurrency": 1, "settings": {}, "trace": None}
    target = SimpleNamespace(open=lambda: runtime, fingerprint=dict)
    with pytest.raises(fw.CancelledError, match="runtime is closed"):
        BatchJob(binder=binder, source=source, output=output, target=target, **plain).run()
    assert records(output) == [{"row": 1, "value": ""}]
