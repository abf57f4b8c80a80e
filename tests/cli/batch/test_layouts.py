"""Every line of a file becomes a row, gets a note, or stops the command with the flag that settles it."""

import pytest

import forkwright as fw
from forkwright.cli.batch.binding.document import DocumentField
from forkwright.cli.batch.readers.input_file import InputFile
from forkwright.cli.batch.readers.notes import Notes


@pytest.fixture
def read(tmp_path):
    def read(content, name="a.csv", **flags):
        (tmp_path / name).write_text(content)
        notes = Notes()
        rows = list(InputFile(tmp_path / name, None, ["text"], **flags).rows(notes))
        return rows, "\n".join(notes)

    return read


@pytest.mark.parametrize(
    "content",
    [
        "id,channel,message\n1,email,Hi\n2,chat,Yo\n3,text,Bye\n4,chat,Ta",
        "id,channel,message\n1,text,Hi\n2,text,Yo",
        "name,channel,message\nAnn,email,Hi\nBob,text,Yo\nCat,TEXT,Bye",
        "channel;message\ntext;My parcel is late.\nemail;Fine, thanks",
        "id;message\n1;Call, text\n2;Call, write",
        "id,text\n1,text\n2,a|text|b",
        "#,channel,message\n1,text,Hi",
        ",message\n0,Hi\n1,Yo",
        "region,2023,2024\nNorth,1,2",
        "text,2024-01,2024-02\na,5,6",
        "Timestamp,Tell us more about it.\n2024-01-31,Good",
    ],
)
def test_a_value_never_displaces_the_header(read, content):
    rows, _ = read(content)
    assert [(row.line, row.fault) for row in rows] == [(n + 2, None) for n in range(content.count("\n"))]


@pytest.mark.parametrize("header", ["id,text", "id,message", "id;text", "No.\ttext"])
@pytest.mark.parametrize(
    ("above", "skipped"),
    [
        ("Customer notes\n", "line 1:"),
        ("Notes\n\n", "line 1:"),
        ("Shop\nReport\n\n", "lines 1, 2:"),
        ("# Exported: 2024-01-31\n# Source: shop, till 2\n", "lines 1, 2:"),
    ],
)
def test_a_title_is_skipped_and_reported(read, above, skipped, header):
    delimiter = header.replace("No.", "id")[2]
    rows, notes = read(f"{above}{header}\n1{delimiter}Hi\n2{delimiter}Yo\n")
    assert [list(row.data.values()) for row in rows] == [["1", "Hi"], ["2", "Yo"]]
    assert f"{skipped} skipped above the header" in notes


@pytest.mark.parametrize("above", ["Notes, March", "Exported,2024-01-31", "Source,shop\nOwner,Ann\n"])
def test_a_title_may_hold_the_delimiter(read, above):
    assert [row.data for row in read(f"{above}\nid,text\n1,Hi")[0]] == [{"id": "1", "text": "Hi"}]


@pytest.mark.parametrize(
    "start",
    [
        "Customer notes\nid, text",
        "Customer notes\nname; message",
        "Customer notes\nname | message",
        "Customer notes\n\nname, message",
        "# Exported today\n# id, message",
    ],
)
def test_a_space_may_follow_the_delimiter_below_a_title(read, start):
    delimiter = next(mark for mark in "|;," if mark in start)
    first, second = ("1", "2") if "id" in start else ("Ann", "Bob")
    rows, _ = read(f"{start}\n{first}{delimiter} Hi\n{second}{delimiter} Yo\n")
    assert [list(row.data.values()) for row in rows] == [[first, "Hi"], [second, "Yo"]]


@pytest.mark.parametrize("repeat", ['\ufeff"id",text\n2,b', "text,id\nb,2"])
def test_joined_files_are_each_read_by_their_own_header(read, repeat):
    rows, notes = read(f"id,text\n1,a\n{repeat}")
    assert [row.data for row in rows] == [{"id": "1", "text": "a"}, {"id": "2", "text": "b"}]
    assert notes.startswith("line 3: ")


@pytest.mark.parametrize("above", ["", "Customer notes\n", "Notes\n\n", "# Exported today\n"])
@pytest.mark.parametrize(
    "lines", [["Hello, world", "Fine; thanks, you"], ["1,250", "2,5"], ["a", "b,c", "d"], ["a,b", "c,d"]]
)
def test_one_column_has_no_delimiter(read, above, lines):
    rows, _ = read(above + "\n".join(["text", *lines]))
    assert [row.data for row in rows] == [{"text": line} for line in lines]


@pytest.mark.parametrize(
    ("content", "flags", "first"),
    [
        ("name,channel\nAnn,text\nBob,email", {"header_row": 1}, {"name": "Ann", "channel": "text"}),
        ("Source,shop\nid,text\n1,Hi", {"header_row": 2}, {"id": "1", "text": "Hi"}),
        ("Source,shop\nOwner,Ann\n\nname,text\nBob,Hi", {"header_row": 4}, {"name": "Bob", "text": "Hi"}),
        ("message\nhello\ntext\nbye", {"header_row": 1}, {"message": "hello"}),
        ("name,message\nAnn,Hi, you\nBob,Yo, you\nCat,Ta\nDi,Bye, you", {"header_row": 1}, None),
        (
            "Who,,What\nid,name,message\n1,Ann,Hi",
            {"header_row": 2},
            {"id": "1", "name": "Ann", "message": "Hi"},
        ),
        ("Notes, March\nid,message\n1,Hi", {"header_row": 2}, {"id": "1", "message": "Hi"}),
        ("message\nCall, text\nFine, thanks", {"header_row": 1}, {"message": "Call, text"}),
        ("message\nhello\ncall,text\nbye", {"header_row": 1}, {"message": "hello"}),
        ("name,note\nAnn,Hi\nBob,call,text\nDi,Ta", {"header_row": 1}, {"name": "Ann", "note": "Hi"}),
        ("name,note\nAnn,Hi\nBob,call,text", {"header_row": 1}, {"name": "Ann", "note": "Hi"}),
        ("id,text\n1,Hi\n\nid,name,text\n2,Bob,Yo", {"header_row": 1}, {"id": "1", "text": "Hi"}),
        ("message\nHello, world\nFine, thanks\nYes, do", {"header_row": 1}, {"message": "Hello, world"}),
        ("name,text\nBob,Yes, text\nAnn,No, text\nDi,Hi", {"header_row": 1}, None),
        ("note,name,tag\ncall, text,Bob,a\ncall, text,Di,b\nHi,Ann,c", {"header_row": 1}, None),
        ("channel\ntext\nemail", {"header_row": 1}, {"channel": "text"}),
        ("Notes\n\nmessage\nHi\nYo", {"header_row": 3}, {"message": "Hi"}),
        ("1,text\n2,Hi", {"header_row": 1}, {"1": "2", "text": "Hi"}),
        ('"Best notes\nid,text\n1,Hi', {"header_row": 2}, {"id": "1", "text": "Hi"}),
        ("name,nick;city\nAnn,A;Leeds", {"delimiter": ";"}, {"name,nick": "Ann,A", "city": "Leeds"}),
    ],
)
def test_a_doubt_names_the_flag_that_settles_it(read, content, flags, first):
    with pytest.raises(fw.InputError, match=f"--{next(iter(flags)).replace('_', '-')}|not closed"):
        read(content)
    assert read(content, **flags)[0][0].data == first


@pytest.mark.parametrize(
    ("content", "lines", "note"),
    [
        ("Ann,Leeds\nBob,York", [2], "line 1: taken as the header, 'Ann,Leeds'"),
        ('text\na\n""\n\nb\n\n', [2, 5], "lines 3, 4: skipped as blank"),
        ("id,text\n1,a\nid,text\n2,b", [2, 4], "line 3: skipped as a repeat of the header"),
        ("id,text,tag\n1,a,x\n2,b\n3,c,", [2, 3, 4], "line 3: fewer cells than headings"),
        ("id,,text\n1,,a\n2,x,b", [2, 3], "line 3: a cell is left out"),
        ("id,text,cost\n1,a,2\nTotal,,2", [2, 3], "line 3: looks like totals"),
        ('id,text\n1,"a\n2,b\n3,size 5"\n4,d', [2, 5], "line 2: a quoted cell takes in later lines"),
    ],
)
def test_what_is_skipped_or_assumed_gets_one_note(read, content, lines, note):
    rows, notes = read(content)
    assert [row.line for row in rows] == lines
    assert notes.startswith(note)
    assert "\n" not in notes


def test_a_clean_file_gets_no_note(read):
    assert read('id,text\n1,"two\nlines"\n2,\n\n')[1] == ""


@pytest.mark.parametrize(
    ("content", "data"),
    [
        ("[1, 2]\n[3]\n", [[1, 2], [3]]),
        ('[{"a": 1}]\n\n[{"a": 2}, {"a": 3}]', [[{"a": 1}], [{"a": 2}, {"a": 3}]]),
        ('[]\n"a"\n', [[], "a"]),
        ("[1, 2\n[3]\n", [None, [3]]),
        ("[\n[1, 2],\n[3]\n]\n", [[1, 2], [3]]),
        ("[[1, 2],\n[3]]", [[1, 2], [3]]),
        ("[[1, 2]\n,[3]]", [[1, 2], [3]]),
    ],
)
def test_arrays_as_rows_are_told_from_an_array_of_rows(read, content, data):
    assert [row.data for row in read(content, "a.jsonl")[0]] == data


def test_one_array_on_one_line_is_in_doubt(read):
    with pytest.raises(fw.InputError, match="--format jsonl"):
        read("[1, 2]\n", "a.jsonl")
    assert [row.data for row in read("[1, 2]\n", "a.jsonl", format="jsonl")[0]] == [[1, 2]]
    assert [row.data for row in read("[1, 2]\n", "a.jsonl", format="json")[0]] == [1, 2]
    assert "--format jsonl" in read('[{"a": 1}, {"a": 2}]', "a.jsonl")[1]


@pytest.mark.parametrize("row", ['{"id": 2}', '{"text": " "}', '{"text": null}', "{}", "[]"])
def test_a_row_without_its_document_is_an_error(read, row):
    rows, _ = read(f'{row}\n{{"id": 1, "text": "Hi"}}', "a.jsonl", format="jsonl")
    document = DocumentField(None)
    for each in rows:
        document.observe(each)
    with pytest.raises(fw.InputError, match=r"no field 'text'|text is empty"):
        document.text(rows[0])
