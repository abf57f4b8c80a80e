"""Respells `3.0` and `3e2` as integers where a schema asks for one.

JSON Schema counts them as integers, so a model may write them. But `json.loads` reads them as floats, and
msgspec and pydantic's strict mode refuse them.
"""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from itertools import count
from typing import Any, NamedTuple

from forkwright.programs.schemas.navigation import Keywords, applied, item_schemas, member_schemas

_STRING_OR_FLOAT = re.compile(r'"(?:[^"\\]|\\.)*+"|(-?\d++[.eE][-+.eE\d]*+)')


class _Float(NamedTuple):
    """Stands for the text's `position`-th number that has a fraction or an exponent."""

    position: int


def with_plain_integers(text: str, schema: Keywords | bool) -> str:
    """The JSON text, with digits alone for each whole number that the schema does not allow to be a float."""
    if not any(_is_whole(number) for number in _STRING_OR_FLOAT.findall(text) if number):
        return text
    parsed, matched = count(), count()
    value = json.loads(text, parse_float=lambda _: _Float(next(parsed)))
    positions = set(_integer_positions(value, [schema], schema))

    def respell(found: re.Match[str]) -> str:
        is_integer = found[1] and next(matched) in positions and _is_whole(found[1])
        return str(int(Decimal(found[1]))) if is_integer else found[0]

    return _STRING_OR_FLOAT.sub(respell, text)


def _is_whole(number: str) -> bool:
    return float(number).is_integer() and Decimal(number) == Decimal(number).to_integral_value()


def _integer_positions(value: Any, schemas: list[Any], root: Any) -> Iterator[int]:
    options = applied(schemas, root)
    if isinstance(value, _Float):
        types = {name for schema in options for name in _number_types(schema)}
        yield from [value.position] * (types == {"integer"})
    elif isinstance(value, dict):
        for name, member in value.items():
            yield from _integer_positions(member, member_schemas(options, name), root)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _integer_positions(item, item_schemas(options, index), root)


def _number_types(schema: Keywords) -> set[str]:
    """Which of "integer" and "number" the schema names, or else lists values of."""
    if types := schema.get("type"):
        return {name for name in ("integer", "number") if name in types}
    listed = {type(value) for value in schema.get("enum") or [schema.get("const")]}
    return {name for kind, name in ((int, "integer"), (float, "number")) if kind in listed}
