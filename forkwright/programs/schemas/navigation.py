"""Finds the subschemas that apply to each part of a value. The compiler reports what is malformed."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from jsonpointer import escape, unescape

Keywords = dict[str, Any]


def applied(schemas: list[Any], root: Any) -> list[Keywords]:
    """The schemas, and their subschemas that may apply to the same value."""
    found: dict[int, Keywords] = {}
    pending = list(schemas)
    for schema in pending:
        if isinstance(schema, dict) and id(schema) not in found:
            found[id(schema)] = schema
            pending += [one for key in ("allOf", "anyOf", "oneOf") for one in listed(schema, key)]
            pending += [schema.get("then"), schema.get("else"), _target(str(schema.get("$ref")), root)]
    return list(found.values())


def listed(schema: Keywords, keyword: str) -> list[Any]:
    value = schema.get(keyword, [])
    return value if isinstance(value, list) else [value]


def properties(options: list[Keywords], keyword: str = "properties") -> Keywords:
    declared = (schema.get(keyword) for schema in options)
    return {name: each for named in declared if isinstance(named, dict) for name, each in named.items()}


def member_schemas(options: list[Keywords], name: str) -> list[Any]:
    found = []
    for schema in options:
        declared, patterned = properties([schema]), properties([schema], "patternProperties")
        found += (
            [declared[name]]
            if name in declared
            else [schema.get("additionalProperties"), *patterned.values()]
        )
    return found


def item_schemas(options: list[Keywords], index: int) -> list[Any]:
    found = []
    for schema in options:
        prefix, rest = listed(schema, "prefixItems"), schema.get("items")
        if isinstance(rest, list):
            prefix, rest = rest, schema.get("additionalItems")
        found.append(prefix[index] if index < len(prefix) else rest)
    return found


def allows_null(options: list[Keywords]) -> bool:
    """Whether a subschema says so. One that says nothing of types does not count."""
    return any(
        "null" in listed(one, "type") or one.get("nullable") is True or None in choices([one])
        for one in options
    )


def choices(options: list[Keywords]) -> list[Any]:
    return [value for one in options for value in ([one["const"]] if "const" in one else listed(one, "enum"))]


def leaves(
    value: Any, schemas: list[Any], root: Any, pointer: str = ""
) -> Iterator[tuple[str, Any, list[Keywords]]]:
    """Each part of the value that is no list or object, with its pointer and its subschemas."""
    options = applied(schemas, root)
    if isinstance(value, dict):
        for name, member in value.items():
            yield from leaves(member, member_schemas(options, name), root, child(pointer, name))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from leaves(item, item_schemas(options, index), root, child(pointer, index))
    else:
        yield pointer, value, options


def child(pointer: str, step: str | int) -> str:
    return f"{pointer}/{escape(str(step))}"


def _target(reference: str, root: Any) -> Any:
    """What a reference such as `#/$defs/Item` points to. None for any other kind of reference."""
    start, *steps = unquote(reference).split("/")
    target = root if start == "#" else None
    for step in steps:
        target = target.get(unescape(step)) if isinstance(target, dict) else None
    return target
