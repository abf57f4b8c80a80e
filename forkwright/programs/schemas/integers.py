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
from urllib.parse import unquote

_STRING_OR_FLOAT = re.compile(r'"(?:[^"\\]|\\.)*+"|(-?\d++[.eE][-+.eE\d]*+)')

_Keywords = dict[str, Any]


class _Float(NamedTuple):
    """Stands for the text's `position`-th number that has a fraction or an exponent."""

    position: int


def with_plain_integers(text: str, schema: _Keywords | bool) -> str:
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
    applied = _applied(schemas, root)
    if isinstance(value, _Float):
        types = {name for schema in applied for name in _number_types(schema)}
        yield from [value.position] * (types == {"integer"})
    elif isinstance(value, dict):
        for name, member in value.items():
            yield from _integer_positions(member, [one for s in applied for one in _members(s, name)], root)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _integer_positions(item, [_item(schema, index) for schema in applied], root)


def _applied(schemas: list[Any], root: Any) -> list[_Keywords]:
    """The schemas, and their subschemas that may apply to the same value."""
    found: dict[int, _Keywords] = {}
    pending = list(schemas)
    while pending:
        if isinstance(schema := pending.pop(), dict) and id(schema) not in found:
            found[id(schema)] = schema
            pending += [one for key in ("allOf", "anyOf", "oneOf") for one in schema.get(key) or ()]
            pending += [schema.get("then"), schema.get("else"), _target(schema.get("$ref") or "", root)]
    return list(found.values())


def _target(reference: str, root: Any) -> Any:
    """What a reference such as `#/$defs/Item` points to. None for any other kind of reference."""
    start, *steps = unquote(reference).split("/")
    target = root if start == "#" else None
    for step in steps:
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target


def _number_types(schema: _Keywords) -> set[str]:
    """Which of "integer" and "number" the schema names, or else lists values of."""
    if types := schema.get("type"):
        return {name for name in ("integer", "number") if name in types}
    listed = {type(value) for value in schema.get("enum") or [schema.get("const")]}
    return {name for kind, name in ((int, "integer"), (float, "number")) if kind in listed}


def _members(schema: _Keywords, name: str) -> list[Any]:
    if name in (schema.get("properties") or ()):
        return [schema["properties"][name]]
    return [schema.get("additionalProperties"), *dict(schema.get("patternProperties") or {}).values()]


def _item(schema: _Keywords, index: int) -> Any:
    prefix, rest = schema.get("prefixItems") or (), schema.get("items")
    if isinstance(rest, list):
        prefix, rest = rest, schema.get("additionalItems")
    return prefix[index] if index < len(prefix) else rest
