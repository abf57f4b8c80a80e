import json

import pytest
from pydantic import BaseModel

import forkwright as fw
from forkwright.cli.batch.binding.binder import ByName
from forkwright.cli.batch.readers.input_file import InputFile
from forkwright.cli.batch.readers.text import read_json
from forkwright.programs.interface import ProgramInterface

TABLE = 'id,text,tags\n1,"Zoë said ""hi"", then; left","[""a""]"\n2,"two\nlines",\n'
RECORDS = [{"id": 1, "text": 'Zoë said "hi", then; left', "tags": ["a"]}, {"id": 2, "text": "two\nlines"}]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
SEMICOLONS = 'id;text;tags\n1;"Zoë said ""hi"", then; left";"[""a""]"\n2;"two\nlines";\n'


@fw.program
def note(s, id: int, text: str, tags: tuple[str, ...] = ()): ...


def rows_of(folder, name, content, encoding=None):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(InputFile(folder / name, encoding, ["id", "text", "tags"]).rows())


FORMS = {
    "plain.csv": TABLE,
    "semicolons.csv": SEMICOLONS,
    "hinted.csv": "sep=;\n" + SEMICOLONS,
    "titled.csv": "Notes, March,,\n,,\n\n" + TABLE + ",,\n\n",
    "headings.csv": TABLE.replace("id,text,tags", "ID, Text ,TAGS,"),
    "table.txt": TABLE,
    "lines.jsonl": "\n" + LINES + "\n\n",
    "lines.json": LINES,
    "array.json": json.dumps(RECORDS, indent=2),
    "array.jsonl": json.dumps(RECORDS),
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-be", "\n")]
)
def test_files_as_people_save_them_give_the_same_calls(tmp_path, name, encoding, newline):
    rows = rows_of(tmp_path, name, FORMS[name].replace("\n", newline).encode(encoding))
    calls = [ByName(ProgramInterface(note), {}).bind(row)._kwargs for row in rows]
    assert calls == [RECORDS[0] | {"tags": ("a",)}, RECORDS[1] | {"tags": ()}]


@pytest.mark.parametrize(
    ("name", "content", "fault"),
    [
        ("a.jsonl", b'{"id": 1}\n\n{"id": \n{"id": 3}', "not JSON"),
        ("a.jsonl", b'{"id": 1}\n\n{"text": "Zo\xeb"}\n{"id": 3}', "--encoding"),
        ("a.jsonl", b'{"id": 1}\n\n{"id": 2, "id": 4}\n{"id": 3}', "'id' has two values"),
        ("a.json", b'[{"id": 1},\n\n{"id": 2, "id": 4},\n{"id": 3}]', "'id' has two values"),
        ("a.csv", b"id,text\n1,a\n# Checked\n3,d", "comment"),
        ("a.csv", b"id,text\n1,a\n2,b,c\n3,d", "3 cells under 2"),
        ("a.csv", b'id,text\n1,a\n2,"b"c\n3,d', "quotation marks"),
    ],
)
def test_a_bad_row_fails_alone(tmp_path, name, content, fault):
    first, bad, last = rows_of(tmp_path, name, content)
    assert (first.fault, last.fault, bad.line) == (None, None, 3)
    assert fault in bad.fault


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("a.csv", 'id,text\n1,"open\n2,b\n3,c', "line 2: a quoted cell is not closed"),
        ("a.txt", "Two lamps to Leeds.\nOne rug to York.", "does not look like a header"),
        ("a.csv", "text,text\n1,2", "two columns"),
        ("a.json", '[{"id": 1},\n{"id": }]', "line 2: not JSON"),
        ("a.json", '[{"id": 1}', "closing bracket"),
        ("a.csv", b"PK\x03\x04", "workbook"),
    ],
)
def test_a_fault_that_makes_later_rows_unreadable_is_named(tmp_path, name, content, complaint):
    with pytest.raises(fw.InputError, match=complaint):
        rows_of(tmp_path, name, content)


def test_a_long_array_is_read_in_pieces(tmp_path):
    items = [number * 1e-3 if number % 2 else "é" * (number % 97) for number in range(20_000)]
    rows = rows_of(tmp_path, "a.json", json.dumps(items, indent=0))
    assert [row.data for row in rows] == items
    assert rows[-1].line == 20_001


def test_another_encoding_can_be_named(tmp_path):
    assert rows_of(tmp_path, "a.csv", "text\nZoë at last".encode("cp1252"), "cp1252")[0].data == {
        "text": "Zoë at last"
    }


def test_a_schema_file_is_read_alike(tmp_path):
    (tmp_path / "schema.json").write_bytes('{"const":\r\n"é"}'.encode("utf-16"))
    assert read_json(tmp_path / "schema.json") == {"const": "é"}
    (tmp_path / "schema.json").write_text('{"const":\n1,}')
    with pytest.raises(fw.InputError, match="line 2, column 3"):
        read_json(tmp_path / "schema.json")


def test_a_model_takes_a_whole_row_as_parameters_would(tmp_path):
    class Note(BaseModel):
        id: int
        tags: list[str] = []

    @fw.program
    def whole(s, note: Note, text: str = ""): ...

    binder = ByName(ProgramInterface(whole), {})
    calls = [binder.bind(row) for row in rows_of(tmp_path, "a.csv", TABLE.replace("id,", "ID,"))]
    assert [call._kwargs["note"] for call in calls] == [Note(id=1, tags=["a"]), Note(id=2)]
    assert calls[1]._kwargs["text"] == "two\nlines"


def test_a_row_that_fits_no_parameter_does_not_run_on_defaults(tmp_path):
    @fw.program
    def lenient(s, body: str = ""): ...

    with pytest.raises(fw.InputError, match="no field 'body', only 'id'"):
        ByName(ProgramInterface(lenient), {}).bind(rows_of(tmp_path, "a.csv", TABLE)[0])
