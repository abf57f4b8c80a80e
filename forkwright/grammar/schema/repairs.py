"""Rewrites malformed keywords that real clients send, where their meaning is clear."""

import contextlib
import json
from typing import Any

_MAPS = {"properties", "patternProperties", "dependencies", "dependentRequired", "dependentSchemas"}
_EMPTY_MEANS_ABSENT = {"type", "enum", "required", "format", "anyOf", "oneOf", "$ref"}
_QUOTED_PREFIXES = ("min", "max", "exclusiveM", "multipleOf", "uniqueItems", "additionalProperties")
_TYPE_ALIASES = {
    **dict.fromkeys(("none", "nonetype"), "null"),
    **dict.fromkeys(("int", "int32", "int64", "long"), "integer"),
    **dict.fromkeys(("float", "double", "decimal"), "number"),
    **dict.fromkeys(("str", "text"), "string"),
    **dict.fromkeys(("list", "tuple"), "array"),
    **dict.fromkeys(("dict", "map"), "object"),
    "bool": "boolean",
}


def repaired(keywords: dict[str, Any]) -> dict[str, Any]:
    """Repair what any schema may hold.

    Serializers write an unset field as null, and PHP writes an empty map as `[]`. A boolean `required` is
    draft 3's, and belongs to the enclosing object.
    """
    keywords = {
        key: value
        for key, value in keywords.items()
        if not ((value is None and key != "const") or (value == [] and key in _MAPS))
    }
    if isinstance(keywords.get("required"), bool):
        del keywords["required"]
    properties, required = keywords.get("properties"), keywords.get("required", [])
    if isinstance(properties, dict) and isinstance(required, list):
        flagged = [
            name for name, one in properties.items() if isinstance(one, dict) and one.get("required") is True
        ]
        keywords |= {"required": required + flagged} if flagged else {}
    return keywords


def repaired_for_tool(keywords: dict[str, Any]) -> dict[str, Any]:
    """Repair more, because one refused tool blocks the whole chat, even if the model would never call it."""
    keywords = {
        key: _unquoted(value) if key.startswith(_QUOTED_PREFIXES) else value
        for key, value in keywords.items()
        if not (key in _EMPTY_MEANS_ABSENT and value in ("", [], {}))
    }
    if isinstance(required := keywords.get("required"), str):
        keywords["required"] = [required]
    if not isinstance(keywords.get("format", ""), str):
        del keywords["format"]
    if keywords.get("type") is not None:
        keywords["type"] = _types(keywords["type"])
    if isinstance(keywords.get("properties"), dict):
        keywords |= _properties(keywords["properties"], keywords.get("required"))
    if isinstance(keywords.get("items"), str):
        keywords["items"] = {"type": keywords["items"]}
    return repaired(keywords)


def _unquoted(value: Any) -> Any:
    """The number or boolean that a string spells, as in `"minimum": "1"`."""
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        return json.loads(value)
    return value


def _types(types: Any) -> Any:
    """Read type names in any case, and those of programming languages. None if any type is allowed."""
    names = [str(name).lower() for name in (types if isinstance(types, list) else [types])]
    return None if "any" in names else [_TYPE_ALIASES.get(name, name) for name in names]


def _properties(properties: dict[str, Any], required: Any) -> dict[str, Any]:
    """Read null or a type's name in place of a schema, and a `required` list that is one level too deep."""
    if not required and isinstance(properties.get("required"), list):
        properties = dict(properties)
        required = properties.pop("required")
    schemas = {
        name: {"type": one} if one is None or isinstance(one, str) else {} if one == [] else one
        for name, one in properties.items()
    }
    return {"properties": schemas, "required": required}
