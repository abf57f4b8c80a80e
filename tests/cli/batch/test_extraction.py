"""`extract` and `eval`: their inputs, examples and outputs."""

import csv
import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

import forkwright as fw
from forkwright.cli import app
from forkwright.cli.batch.binding.labelled import LabelReader
from forkwright.cli.batch.readers.input_file import InputFile
from forkwright.cli.batch.readers.notes import Notes
from forkwright.cli.batch.scores import Outcome, report

APP = """
import forkwright as fw
from pydantic import BaseModel

class Order(BaseModel):
    city: fw.Quote
    note: str = ""
"""
EXAMPLE = '{"text": "To Oslo", "value": {"city": "Oslo"}}\n'


@pytest.fixture
def forkwright(local, puppet):
    Path("app.py").write_text(APP)
    Path("in.csv").write_text("ID,text\n=1+1,To Lima\n-7,\n3,Lima again\n")
    puppet.say('{"city": "Lima", "note": "@cmd\\n\\"x\\""}')

    def run(command, stdin=None):
        arguments = f"{command} --schema app.py:Order {local}".split()
        return CliRunner().invoke(app, arguments, input=stdin, catch_exceptions=False)

    return run


def records(outcome):
    return [json.loads(line) for line in outcome.stdout.splitlines()]


def test_rows_keep_their_fields_and_gain_confidence(forkwright):
    Path("examples.jsonl").write_text(EXAMPLE)
    first, second, _ = records(forkwright("extract --input in.csv --keep id --examples examples.jsonl"))
    assert (first["id"], first["value"]["city"], first["fields"]["/city"]["span"]) == ("=1+1", "Lima", [3, 7])
    assert 0 <= first["confidence"] <= 1
    assert second == {"row": 2, "id": "-7", "error": "line 3: its text is empty", "line": 3}


@pytest.mark.parametrize(
    ("content", "count"),
    [
        ("Dear Bo,\n\nSend it to Lima, please.\nThanks, Ann\n", 1),
        ("Hello, Lima\nThanks, Ann\n", 1),
        ("[Draft] To Lima\nSoon\n", 1),
        ("To Lima", 1),
        ("Hello Lima,\nThanks,\n", 1),
        ("text\nTo Lima\nLima again\n", 2),
        ("id\tmessage\n1\tTo Lima\n2\tLima, again\n", 2),
        ('{"text": "To Lima"}\n{"text": "Lima again"}\n', 2),
    ],
)
def test_stdin_and_text_files_are_rows_or_a_document(forkwright, content, count):
    Path("note.txt").write_text(content)
    for outcome in (forkwright("extract", content), forkwright("extract note.txt")):
        assert [record["value"]["city"] for record in records(outcome)] == ["Lima"] * count
        assert ("one document" in outcome.stderr) == (count == 1)


def test_a_folder_gives_a_row_for_each_file(forkwright):
    Path("notes/old").mkdir(parents=True)
    Path("notes/a.txt").write_text("To Lima", encoding="utf-16")
    Path("notes/old/b.md").write_text("Lima")
    Path("notes/scan.pdf").write_text("%PDF")
    for name in (".DS_Store", "desktop.ini", "a.txt:Zone.Identifier", "old.jsonl", "old.jsonl.resume"):
        Path("notes", name).write_text("No document")
    for _ in range(2):
        forkwright("extract --input notes --output notes/out.jsonl")
    found = map(json.loads, Path("notes/out.jsonl").read_text().splitlines())
    assert [(record["file"], record.get("error")) for record in found] == [
        ("notes/a.txt", None),
        (
            "notes/scan.pdf",
            "notes/scan.pdf: it is not text, a readable PDF or an image: its name says application/pdf",
        ),
        ("notes/old/b.md", None),
    ]


def test_a_table_has_no_formula_and_resumes_from_any_byte(forkwright):
    command, path = "extract in.csv --keep id --output out.csv", Path("out.csv")
    forkwright(command)
    with path.open(encoding="utf-8-sig", newline="") as file:
        first, second, _ = csv.DictReader(file)
    assert list(first) == ["row", "id", "city", "note", "confidence", "doubtful", "error"]
    assert (first["id"], first["city"], first["note"], second["id"]) == ("'=1+1", "Lima", '\'@cmd\n"x"', "-7")
    whole = path.read_bytes()
    for length in (9, whole.index(b"@cmd\n") + 5, len(whole) - 1, len(whole)):
        path.write_bytes(whole[:length])
        assert "3 rows in out.csv, 1 of them errors" in forkwright(command).stderr
        assert path.read_bytes() == whole


def test_other_examples_do_not_resume(forkwright):
    forkwright("extract in.csv --output out.jsonl")
    Path("examples.jsonl").write_text(EXAMPLE)
    with pytest.raises(fw.InputError, match="another set of examples"):
        forkwright("extract in.csv --output out.jsonl --examples examples.jsonl")


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ('{"text": "To Rome", "value": {"city": "Oslo"}}', "does not stand in the text"),
        ('{"text": "To Rome", "value": {"city": 3}}', "value/city"),
        ('{"text": "To Rome"}', "no field 'value'"),
        ('{"text": ', "not JSON"),
    ],
)
def test_a_bad_example_is_refused_with_its_line(forkwright, line, complaint):
    Path("examples.jsonl").write_text(f"{EXAMPLE}\n{line}\n")
    with pytest.raises(fw.InputError, match=f"examples.jsonl, line 3: .*{complaint}"):
        forkwright("extract in.csv --examples examples.jsonl")


@pytest.mark.parametrize(("name", "complaint"), [("sku", "no field 'sku'"), ("value", "its own field")])
def test_a_field_that_cannot_be_kept_is_refused(forkwright, name, complaint):
    with pytest.raises(fw.InputError, match=complaint):
        forkwright(f"extract in.csv --keep {name}")


@pytest.mark.parametrize(
    "content",
    [
        'text,value\nHi,"{""due"": ""2025-01-31"", ""sum"": 1250.5, ""kind"": ""bill""}"\n',
        '{"text": "Hi", "value": {"due": "31/01/2025", "sum": 1250.5, "Kind": "BILL"}}',
        "Labels\n\nText;Due;Sum;Kind;Note\nHi;31.01.2025;1.250,50;Bill;\n",
    ],
)
def test_labels_are_read_as_people_write_them(tmp_path, content):
    due, note = {"type": "string", "format": "date"}, {"type": ["string", "null"]}
    fields = {"due": due, "sum": {"type": "number"}, "kind": {"enum": ["bill"]}, "note": note}
    reader = LabelReader({"properties": fields}, None, {})
    (path := tmp_path / "labels").write_text(content)
    ((_, text, value),) = reader.read(InputFile(path, None, reader.wanted), Notes())
    assert (text, value) == ("Hi", {"due": "2025-01-31", "sum": 1250.5, "kind": "bill"})


def test_eval_scores_each_field_and_lists_the_wrong_rows(forkwright, puppet):
    puppet.say('{"city": "Lima"}')
    labelled = "text,city\nTo Lima,Lima\nFrom Lima to Oslo,Oslo\n"
    lines = [" ".join(line.split()) for line in forkwright("eval", labelled).stdout.splitlines()]
    assert lines[1].startswith("line 3, confidence")
    assert lines[2] == 'city: "Lima", expected "Oslo"'
    assert "city 50.0% 50.0% 50.0% 2" in lines


def test_the_report_counts_list_items_and_sets_rows_aside():
    outcomes = [
        Outcome(1, "a", {"tags": ["x", "y"], "n": 1}, {"tags": ["Y", "x"], "n": 1.0}, 0.9, None),
        Outcome(2, "b\x1b", {"tags": ["x"], "n": None}, {"tags": ["x", "z"], "n": 2}, 0.4, None),
        Outcome(3, "c", {"tags": [], "n": 3}, None, 0.0, "line 3: Timed out"),
    ]
    text = report(outcomes, by_label=False)
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert {"tags 75.0% 100.0% 85.7% 3", "n 50.0% 50.0% 50.0% 2"} <= set(lines)
    assert lines[-3:] == ["0 0.0% 3 33.3%", "0.4 33.3% 2 50.0%", "0.9 66.7% 1 100.0%"]
    assert "\x1b" not in text
