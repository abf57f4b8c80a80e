from datetime import timedelta
from fractions import Fraction
from ipaddress import IPv4Interface

import msgspec
import pydantic
import pytest

from forkwright.programs.schemas.value_types import value_type_of

USUAL_VALUES = {
    timedelta: ['"P3DT4H30M"', '"PT90S"', '"P2W"'],
    complex: ['"1.5-2j"', '"3j"', '"-4"'],
    Fraction: ['"-3/4"', "0.5"],
    IPv4Interface: ['"192.168.0.5/24"'],
    pydantic.IPvAnyAddress: ['"10.0.0.1"', '"2001:db8::1"'],
    pydantic.NaiveDatetime: ['"2024-02-29T23:59:01"', '"1999-12-31T00:00:00.25"'],
    dict[bool, bool]: ['{"true": false}'],
}


@pytest.mark.parametrize("kind", USUAL_VALUES, ids=lambda kind: kind.__name__)
def test_a_type_takes_whatever_its_schema_lets_a_model_write(compiler, generate, kind):
    shape = value_type_of(kind)
    grammar = compiler.json_schema(shape.schema)
    assert all(map(grammar.accepts, USUAL_VALUES[kind]))
    for seed in range(8):
        shape.parse(generate(grammar.guide(close_within=60), seed=seed))


@pytest.mark.parametrize("day", ["2023-02-29", "1900-02-29", "2024-04-31", "2024-13-01"])
def test_a_naive_datetime_is_on_the_calendar(compiler, day):
    assert not compiler.json_schema(value_type_of(pydantic.NaiveDatetime).schema).accepts(f'"{day}T00:00:00"')


class Order(msgspec.Struct):
    sizes: list[int | None]
    counts: dict[str, int]
    pair: tuple[float, int]
    note: str


@pytest.mark.parametrize("schema", [Order, msgspec.json.schema(Order)], ids=["struct", "dict"])
def test_an_integer_is_an_int_however_it_is_spelled(schema):
    text = '{"note": "1.0", "sizes": [3.0, null, 1e22], "counts": {"a": -2.5E1}, "pair": [1.0, 1.0]}'
    value = msgspec.to_builtins(value_type_of(schema).parse(text))
    assert repr([value["note"], value["sizes"], value["counts"], *value["pair"]]) == repr(
        ["1.0", [3, None, 10**22], {"a": -25}, 1.0, 1]
    )
