import dataclasses
import enum
import sqlite3
import sys
from typing import Annotated

import jsonschema
import msgspec
import pydantic
import pytest

import forkwright as fw
from forkwright.programs.interface import ProgramInterface
from forkwright.programs.loading import load_program, load_programs
from forkwright.programs.schemas.data import to_data

FILE = """
from __future__ import annotations
from typing import TYPE_CHECKING
import pydantic
import forkwright as fw
from sibling_of_programs import GREETING
if TYPE_CHECKING:
    from forkwright import State

class Order(pydantic.BaseModel):
    item: Item

class Item(pydantic.BaseModel):
    count: int

@fw.program
def count(s: State, order: Order) -> Item:
    return GREETING, order.item.count

@fw.program
def _helper(s): ...

if __name__ == "__main__":
    raise SystemExit
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def written(text, name="json.py"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return written


def test_a_file_sees_its_siblings_and_its_postponed_annotations_resolve(write):
    write("GREETING = 'hello'", "sibling_of_programs.py")
    path = write(FILE)
    assert list(load_programs(path)) == ["count"]
    for target in (f"{path}:count", str(path)):
        interface = ProgramInterface(load_program(target))
        assert interface.bind({"order": {"item": {"count": 2}}})._run(None) == ("hello", 2)
        assert interface.result_schema["required"] == ["count"]
    with pytest.raises(fw.InputError, match="no program named 'other'; it has count"):
        load_program(f"{path}:other")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = 1\ndef f(:\n", r"json\.py, line 2: SyntaxError"),
        ("def f():\n    raise ValueError('a\\nb')\nf()", r"json\.py, line 2: ValueError: a b$"),
        ("import no_such_module", r"json\.py, line 1: ModuleNotFoundError"),
        ("import sys\nsys.exit(3)", r"json\.py, line 2: SystemExit"),
        ("x = 1", "has no programs"),
    ],
)
def test_a_bad_file_gets_one_line_that_says_where(write, text, message):
    with pytest.raises(fw.InputError, match=message):
        load_programs(write(text))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(fw.InputError, match=r"Cannot read .*absent\.py: No such file"):
        load_program(f"{tmp_path}/absent.py:review")


class Mood(enum.Enum):
    GLAD = "glad"


class Point(msgspec.Struct):
    x: int


@dataclasses.dataclass
class Box:
    point: Point
    mood: Mood


@fw.program
def takes(s, first: Point, /, schema: Annotated[int, pydantic.Field(ge=1)], mood: Mood = Mood.GLAD, *, x=()):
    return first, schema, mood, x


def test_arguments_are_converted_and_fit_their_schema():
    interface, given = ProgramInterface(takes), {"first": {"x": 1}, "schema": 2, "x": [None]}
    assert interface.bind(given)._run(None) == (Point(1), 2, Mood.GLAD, [None])
    jsonschema.validate(given, interface.arguments_schema)
    assert interface.arguments_schema["properties"]["mood"]["default"] == "glad"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([], "must be an object"),
        ({"schema": 1}, "needs the argument 'first'"),
        ({"first": {"x": 1}, "schema": 1, "s": 1}, "no argument 's'"),
        ({"first": {"x": 1}, "schema": 0}, "'schema' for takes: Input should be greater"),
        ({"first": {"x": "a"}, "schema": 1}, "'first' for takes: Expected `int`"),
    ],
)
def test_bad_arguments_are_named(given, message):
    with pytest.raises(fw.InputError, match=message):
        ProgramInterface(takes).bind(given)


def test_classes_of_one_name_keep_their_own_schemas():
    whole, text = pydantic.create_model("It", x=(int, ...)), pydantic.create_model("It", x=(str, ...))

    def both(s, a: list[whole], b: list[text]): ...

    jsonschema.validate(
        {"a": [{"x": 1}], "b": [{"x": "1"}]}, ProgramInterface(fw.program(both)).arguments_schema
    )


def test_only_a_required_argument_must_be_json():
    def needs(s, database: sqlite3.Connection): ...

    def may_take(s, database: sqlite3.Connection | None = None): ...

    assert ProgramInterface(fw.program(may_take)).arguments_schema["properties"] == {}
    with pytest.raises(fw.InputError, match="cannot take 'database' as JSON"):
        ProgramInterface(fw.program(needs))


def test_results_become_json_data():
    model = pydantic.create_model("It", x=(float, ...))
    result = {"box": Box(Point(1), Mood.GLAD), "more": (model(x=1.5), float("nan"))}
    assert to_data(result) == {"box": {"point": {"x": 1}, "mood": "glad"}, "more": [{"x": 1.5}, None]}
    with pytest.raises(fw.Error, match="not JSON"):
        to_data([object()])
