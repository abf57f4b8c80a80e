"""Simpler spellings of a tool's schema, for the prompt of a template that reads only some keywords."""

import json
from typing import Any

from jsonpointer import resolve_pointer

_MOST_REFERENCES = 256
"""For one tool. Inlining could otherwise grow a schema exponentially."""
_NULL = {"type": "null"}


class SchemaSimplifier:
    """Inlines references, and turns `anyOf: [X, null]` into X with `nullable`, as pydantic's schemas need.

    `is_thorough` also rewrites what makes some templates raise: a list of types, and a default that is no
    text beside an `enum` or `oneOf`.
    """

    def __init__(self, root: dict[str, Any], is_thorough: bool) -> None:
        self._root = root
        self._is_thorough = is_thorough
        self._references = 0

    def simplified(self, schema: Any, inside: tuple[str, ...] = ()) -> Any:
        """`inside` are the references that are being inlined."""
        if not isinstance(schema, dict):
            return schema
        if (reference := str(schema.get("$ref"))) not in inside and (target := self._target(reference)):
            return self.simplified(target | _without(schema, "$ref"), (*inside, reference))
        if only := _beside_null(schema.get("anyOf")):
            return self.simplified(only | _without(schema, "anyOf") | {"nullable": True}, inside)
        result = self._tolerable(schema) if self._is_thorough else dict(schema)
        if isinstance(properties := schema.get("properties"), dict):
            result["properties"] = {name: self.simplified(one, inside) for name, one in properties.items()}
        if "items" in schema:
            result["items"] = self.simplified(schema["items"], inside)
        if isinstance(options := schema.get("oneOf"), list):
            result["oneOf"] = [self.simplified(one, inside) for one in options]
        return result

    def _target(self, reference: str) -> dict[str, Any] | None:
        if not reference.startswith("#/"):
            return None
        self._references += 1
        target = resolve_pointer(self._root, reference[1:], None)
        return target if isinstance(target, dict) and self._references <= _MOST_REFERENCES else None

    @staticmethod
    def _tolerable(schema: dict[str, Any]) -> dict[str, Any]:
        result = dict(schema)
        if isinstance(types := schema.get("type"), list):
            result["type"] = next((one for one in types if one != "null"), "null")
            result |= {"nullable": True} if "null" in types else {}
        if not isinstance(schema.get("default", ""), str) and schema.keys() & {"enum", "oneOf"}:
            result["default"] = json.dumps(schema["default"])
        return result


def _beside_null(options: object) -> dict[str, Any] | None:
    if not (isinstance(options, list) and len(options) == 2 and _NULL in options):
        return None
    other = options[1 - options.index(_NULL)]
    return other if isinstance(other, dict) else None


def _without(schema: dict[str, Any], keyword: str) -> dict[str, Any]:
    return {key: value for key, value in schema.items() if key != keyword}
