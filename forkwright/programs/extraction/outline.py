"""Describes a schema to a model as a list of fields. Shown JSON Schema, a small model copies its keywords."""

import json
from collections.abc import Iterator
from typing import Any

from forkwright.programs.schemas.navigation import (
    Keywords,
    allows_null,
    applied,
    choices,
    item_schemas,
    listed,
    member_schemas,
    properties,
)

_FORMATS = {
    "quote": "text copied exactly",
    "date": "date as YYYY-MM-DD",
    "date-time": "ISO 8601 date and time",
}
_LIMITS = {"minimum": "at least", "maximum": "at most", "pattern": "matching"}


def outline(schema: Any) -> str:
    options = applied([schema], schema)
    head = f"Reply with JSON: {_kind(options, schema) or 'any value'}. {description(options)}"
    return "\n".join([head.strip(), *_fields(options, schema, "", set())])


def description(options: list[Keywords]) -> str:
    return " ".join(next((str(one["description"]) for one in options if one.get("description")), "").split())


def _fields(options: list[Keywords], root: Any, indent: str, shown: set[int]) -> Iterator[str]:
    """Each object's fields are listed once, so a recursive schema ends."""
    objects = [one for one in [*options, *applied(item_schemas(options, 0), root)] if id(one) not in shown]
    shown.update(id(one) for one in objects if "properties" in one)
    for name in properties(objects):
        member = applied(member_schemas([one for one in objects if name in properties([one])], name), root)
        yield f"{indent}- {name} ({_kind(member, root) or 'any'}): {description(member)}".rstrip(": ")
        yield from _fields(member, root, indent + "  ", shown)


def _kind(options: list[Keywords], root: Any, is_item: bool = False) -> str:
    kinds = [json.dumps(value, ensure_ascii=False) for value in choices(options) if value is not None]
    for one in options:
        for kind in listed(one, "type") if not choices([one]) else ():
            if kind == "array" and not is_item:
                kinds.append(
                    f"list of {_kind(applied(item_schemas([one], 0), root), root, True) or 'values'}"
                )
            elif kind != "null":
                name = _FORMATS.get(str(one.get("format")), one.get("format")) if kind == "string" else None
                limits = (f"{words} {one[key]}" for key, words in _LIMITS.items() if key in one)
                kinds.append(" ".join([str(name or kind), *limits]))
    return " or ".join(dict.fromkeys(kinds + ["null"] * allows_null(options)))
