"""From a row to a call of a program."""

import json
from collections.abc import Collection
from contextlib import suppress
from typing import Any, Protocol

from forkwright.cli.batch.row import Row, folded
from forkwright.programs.interface import ProgramInterface
from forkwright.programs.state import Call
from forkwright.protocol.errors import InputError


class Binder(Protocol):
    @property
    def wanted(self) -> Collection[str]:
        """The fields that it looks for."""

    def bind(self, row: Row) -> Call[Any]:
        """Or `InputError`, for a row that does not fit."""


class ByName:
    """Fields go to the parameters of like names, and those that no parameter names are left out."""

    def __init__(self, interface: ProgramInterface[Any], fixed: dict[str, Any]) -> None:
        self._interface = interface
        self._fixed = fixed
        schema = interface.arguments_schema
        if unknown := sorted(fixed.keys() - schema["properties"].keys()):
            raise InputError(f"--args names {unknown[0]!r}, which is no parameter of the program")
        self._schemas = {name: one for name, one in schema["properties"].items() if name not in fixed}
        self._required = [name for name in schema["required"] if name not in fixed]
        self._sole = self._schemas[self._required[0]] if len(self._required) == 1 else None
        """The schema of the parameter that may take a whole row."""
        self.wanted = [*self._schemas, *(self._sole or {}).get("properties", ())]

    def bind(self, row: Row) -> Call[Any]:
        return self._interface.bind(self._fixed | self._arguments(row))

    def _arguments(self, row: Row) -> dict[str, Any]:
        arguments = _matched(row, self._schemas, self._required)
        if missing := [name for name in self._required if name not in arguments]:
            return arguments | {missing[0]: self._whole(missing[0], row)}
        if self._schemas and row.data != {} and not any(field_named(name, row) for name in self._schemas):
            raise _lacking(next(iter(self._schemas)), row)  # Or every row would run on the same defaults.
        return arguments

    def _whole(self, name: str, row: Row) -> Any:
        schema = self._sole
        if schema is None or (isinstance(row.data, dict) and schema.get("type") != "object"):
            raise _lacking(name, row)
        if isinstance(row.data, dict) and schema.get("additionalProperties") is False:
            return _matched(row, schema.get("properties", {}), schema.get("required", ()))
        return row.data


def _matched(row: Row, schemas: dict[str, Any], required: Collection[str]) -> dict[str, Any]:
    """An empty cell leaves a field its default."""
    fields = {name: row.data[key] for name in schemas if (key := field_named(name, row))}
    if not row.is_text:
        return fields
    return {
        name: _from_cell(cell, schemas[name]) for name, cell in fields.items() if cell or name in required
    }


def _from_cell(cell: str, schema: dict[str, Any]) -> Any:
    """Lists and objects are written in cells as JSON."""
    if not _may_be_text(schema):
        with suppress(ValueError, RecursionError):
            return json.loads(cell or "null")
    return cell


def _lacking(name: str, row: Row) -> InputError:
    return InputError(f"it has no field {name!r}{listing(row)}")


def field_named(name: str, row: Row) -> str | None:
    keys: list[str] = list(row.data) if isinstance(row.data, dict) else []
    alike = [name] if name in keys else [key for key in keys if folded(key) == folded(name)]
    if len(alike) > 1:
        raise InputError(f"its fields {alike[0]!r} and {alike[1]!r} could both be {name!r}")
    return alike[0] if alike else None


def listing(row: Row) -> str:
    return f", only {', '.join(map(repr, row.data)):.200}" if isinstance(row.data, dict) and row.data else ""


def _may_be_text(schema: dict[str, Any]) -> bool:
    options = schema.get("anyOf", [schema])
    return any(option.get("type", "string") == "string" and "$ref" not in option for option in options)
