"""Converts results to JSON data, checks argument names, and merges schemas' definitions."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import pydantic_core

from forkwright.protocol.errors import Error, InputError


def check_names(program: str, arguments: object, schema: Mapping[str, Any]) -> None:
    if not isinstance(arguments, Mapping):
        raise InputError(f"The arguments of {program} must be an object, not {arguments!r:.60}")
    if unknown := [name for name in arguments if name not in schema["properties"]]:
        known = ", ".join(schema["properties"]) or "none"
        raise InputError(f"{program} has no argument {unknown[0]!r:.60}; it takes {known}")
    if missing := [name for name in schema["required"] if name not in arguments]:
        raise InputError(f"{program} needs the argument {missing[0]!r}")


def hoist_definitions(schema: Any, definitions: dict[str, Any], prefix: str = "#/$defs/") -> Any:
    """Move the schema's `$defs` into `definitions`, renaming them on a clash, and return the rest."""
    own, suffix = schema.get("$defs", {}), 1

    def renamed(name: str) -> str:
        return name if suffix == 1 else f"{name}{suffix}"

    while True:
        moved = _with_references(schema, lambda name: prefix + renamed(name))
        added = {renamed(name): moved["$defs"][name] for name in own}
        if all(definitions.get(name, definition) == definition for name, definition in added.items()):
            definitions |= added
            return {key: value for key, value in moved.items() if key != "$defs"}
        suffix += 1


def _with_references(node: Any, target: Callable[[str], str]) -> Any:
    """Rewrite every string that points into `$defs`: a discriminator's mapping has them outside `$ref`."""
    if isinstance(node, dict):
        return {key: _with_references(value, target) for key, value in node.items()}
    if isinstance(node, list):
        return [_with_references(item, target) for item in node]
    is_reference = isinstance(node, str) and node.startswith("#/$defs/")
    return target(node.removeprefix("#/$defs/")) if is_reference else node


def to_data(value: object) -> Any:
    """Plain JSON data for any result: models, dataclasses, structs, enums and containers of them."""
    try:
        # The round trip through text turns NaN and infinities into null.
        return json.loads(pydantic_core.to_json(value, inf_nan_mode="null", fallback=_plain))
    except ValueError as error:
        raise Error(f"The program's result is not JSON: {error}") from None


def _plain(value: object) -> Any:
    if isinstance(value, Error):  # From `join(return_errors=True)`.
        return {"error": {"type": type(value).__name__, "message": str(value)}}
    if isinstance(value, msgspec.Struct):
        return msgspec.to_builtins(value, enc_hook=to_data)
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it holds {value!r:.60}")
