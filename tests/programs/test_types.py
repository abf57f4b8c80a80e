import dataclasses
import enum
import re
from typing import Annotated, Literal, TypedDict

import msgspec
import pydantic
import pytest

import forkwright as fw
from forkwright.programs.partial import partial_value


class Colour(enum.Enum):
    RED = "red"
    TEAL = "teal"


class Model(pydantic.BaseModel):
    colour: Colour
    is_dry: bool = pydantic.Field(alias="dry")


@dataclasses.dataclass(frozen=True)
class Data:
    colour: Colour


class Struct(msgspec.Struct):
    colour: Colour


class Dictionary(TypedDict):
    dry: bool


class Order(pydantic.BaseModel):
    name: str
    count: int
    paints: list[Data]


@fw.program
def make(s, **constraint):
    s += fw.user("Describe the paint.") + fw.assistant(fw.gen("x", max_tokens=60, **constraint))
    return s["x"]


@pytest.mark.parametrize(
    ("schema", "kind"),
    [
        (Model, Model),
        (Data, Data),
        (Struct, Struct),
        (Dictionary, dict),
        (Colour, Colour),
        (Literal[1, 2], int),
        (Annotated[list[Struct], msgspec.Meta(max_length=1)], list),
        ({"type": "boolean"}, bool),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_value_has_its_type(client, schema, kind):
    assert type(client.run(make(schema=schema), seed=1).value) is kind


def test_patterns_and_grammars(client):
    assert client.run(make(regex=re.compile("red|teal", re.IGNORECASE)), seed=1).value.lower() in (
        "red",
        "teal",
    )
    assert client.run(make(grammar='root ::= "(" [ab] ")"'), seed=1).value in ("(a)", "(b)")


def test_a_validator_that_fails_is_an_error_with_the_text(client):
    class Picky(pydantic.BaseModel):
        dry: bool

        @pydantic.field_validator("dry")
        @classmethod
        def never(cls, value):
            raise ValueError("never good enough")

    with pytest.raises(fw.ConstraintError, match="never good enough") as caught:
        client.run(make(schema=Picky))
    assert caught.value.text.startswith('{"dry"')


def test_streams_carry_typed_partial_values(client):
    *events, result = client.stream(make(schema=Model), seed=1)
    partials = [event.value for event in events if event.kind == "text"]
    assert all(isinstance(partial, Model) for partial in partials)
    assert (partials[0].is_dry, partials[-1].is_dry) == (None, result.value.is_dry)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"na', (None, None, None)),
        ('{"name": "No. 1', ("No. 1", None, None)),
        ('{"name": "A", "count": 1', ("A", None, None)),
        ('{"name": "A", "count": 12, "paints": [{"colour": "te', ("A", 12, [Data(None)])),
        ('{"name": "A", "count": 12, "paints": [{"colour": "teal"}', ("A", 12, [Data(Colour.TEAL)])),
    ],
)
def test_a_partial_value_shows_only_what_is_known(text, expected):
    order = partial_value(text, Order)
    assert (order.name, order.count, order.paints) == expected
