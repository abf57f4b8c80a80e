import dataclasses
import enum
import re
from decimal import Decimal
from typing import Annotated, Literal, Required, TypedDict

import msgspec
import pydantic
import pytest

import forkwright as fw
from forkwright.programs.schemas.partial import partial_value
from forkwright.programs.schemas.value_types import value_type_of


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


class Parcel(TypedDict, total=False):
    grams: Required[Annotated[int, pydantic.Field(ge=700, le=705)]]
    model: Model
    inner: "list[Parcel] | None"


@dataclasses.dataclass
class Light:
    grams: Annotated[int, msgspec.Meta(le=5)]


class Mixed(msgspec.Struct):
    grams: Annotated[int, pydantic.Field(le=5)]


def test_no_bound_is_lost_between_libraries():
    schema = value_type_of(list[Parcel]).schema["$defs"]["Parcel"]
    assert (schema["properties"]["grams"]["minimum"], schema["required"]) == (700, ["grams"])
    assert value_type_of(Light).schema["$defs"]["Light"]["properties"]["grams"]["maximum"] == 5
    with pytest.raises(fw.GrammarError, match="would ignore"):
        value_type_of(Mixed)


def test_types_whose_schemas_pydantic_leaves_loose_get_values(runtime):
    kinds = {Decimal: Decimal, dict[int, bool]: dict, pydantic.HttpUrl: pydantic.HttpUrl}
    kinds[pydantic.TypeAdapter(bool)] = bool

    @fw.program
    def example(s, kind):
        s += fw.user("Give an example.") + fw.gen("x", schema=kind, max_tokens=12, on_budget="close")
        return type(s["x"])

    assert [result.value for result in runtime.map(map(example, kinds), seed=1)] == list(kinds.values())


def test_whatever_a_validator_raises_is_a_constraint_error():
    shape = value_type_of(Annotated[int, pydantic.AfterValidator({}.__getitem__)])
    with pytest.raises(fw.ConstraintError) as caught:
        shape.parse("7")
    assert caught.value.text == "7"


def test_a_partial_union_takes_the_class_that_fits():
    assert partial_value('{"name": "A', Model | Order | None).name == "A"
