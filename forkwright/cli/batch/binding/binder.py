"""Binds a row's fields to a program's parameters."""

import json
from collections.abc import Collection
from contextlib import suppress
from typing import Any, Protocol

from forkwright.cli.batch.readers.row import Row, normalize_name
from forkwright.programs.interface import ProgramInterface
from forkwright.programs.state import Call
from forkwright.protocol.errors import InputError


class Binder(Protocol):
    @property
    def wanted(self) -> Collection[str]:
        """The names of the fields that `bind` looks for in a row."""

    def bind(self, row: Row) -> Call[Any]:
        """The program call for a row. Raises `InputError` if the row does not fit the parameters."""


class ByName:
    """Binds each field to the parameter of the same normalized name, and ignores the other fields."""

    def __init__(self, interface: ProgramInterface[Any], fixed: dict[str, Any]) -> None:
        self._interface = interface
        self._fixed = fixed
        schema = interface.arguments_schema
        if unknown := sorted(fixed.keys() - schema["properties"].keys()):
            raise InputError(f"--args names {unknown[0]!r}, which is no parameter of the program")
        self._schemas = {name: field for name, field in schema["properties"].items() if name not in fixed}
        self._required = [name for name in schema["required"] if name not in fixed]
        self._whole_row_schema = self._schemas[self._required[0]] if len(self._required) == 1 else None
        """If just one parameter is required, its schema. It takes the whole row when no field matches it."""
        self.wanted = [*self._schemas, *(self._whole_row_schema or {}).get("properties", ())]

    def bind(self, row: Row) -> Call[Any]:
        return self._interface.bind(self._fixed | self._arguments(row))

    def _arguments(self, row: Row) -> dict[str, Any]:
        arguments = _match_fields(row, self._schemas, self._required)
        if missing := [name for name in self._required if name not in arguments]:
            return arguments | {missing[0]: self._whole_row(missing[0], row)}
        if self._schemas and row.data != {} and not any(field_named(name, row) for name in self._schemas):
            raise _missing_field(
                next(iter(self._schemas)), row
            )  # Or every row would run on the same defaults.
        return arguments

    def _whole_row(self, name: str, row: Row) -> Any:
        schema = self._whole_row_schema
        if schema is None or (isinstance(row.data, dict) and schema.get("type") != "object"):
            raise _missing_field(name, row)
        if isinstance(row.data, dict) and schema.get("additionalProperties") is False:
            return _match_fields(row, schema.get("properties", {}), schema.get("required", ()))
        return row.data


def _match_fields(row: Row, schemas: dict[str, Any], required: Collection[str]) -> dict[str, Any]:
    """The row's values for the names in `schemas`. An empty optional cell is omitted, to get its default."""
    fields = {name: row.data[key] for name in schemas if (key := field_named(name, row))}
    if not row.is_text:
        return fields
    return {
        name: _from_cell(cell, schemas[name]) for name, cell in fields.items() if cell or name in required
    }


def _from_cell(cell: str, schema: dict[str, Any]) -> Any:
    """Parses a CSV cell as JSON, unless its schema accepts a string."""
    if not _may_be_text(schema):
        with suppress(ValueError, RecursionError):
            return json.loads(cell or "null")
    return cell


def _missing_field(name: str, row: Row) -> InputError:
    return InputError(f"it has no field {name!r}{available_fields(row)}")


def field_named(name: str, row: Row) -> str | None:
    keys: list[str] = list(row.data) if isinstance(row.data, dict) else []
    matches = [name] if name in keys else [key for key in keys if normalize_name(key) == normalize_name(name)]
    if len(matches) > 1:
        raise InputError(f"its fields {matches[0]!r} and {matches[1]!r} could both be {name!r}")
    return matches[0] if matches else None


def available_fields(row: Row) -> str:
    """The end of a message about a missing field, which lists those that the row does have."""
    return f", only {', '.join(map(repr, row.data)):.200}" if isinstance(row.data, dict) and row.data else ""


def _may_be_text(schema: dict[str, Any]) -> bool:
    options = schema.get("anyOf", [schema])
    return any(option.get("type", "string") == "string" and "$ref" not in option for option in options)
