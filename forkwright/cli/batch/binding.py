"""From a row to a call of a program."""

import json
from collections.abc import Collection
from contextlib import suppress
from typing import Any, Protocol

from forkwright.cli.batch.row import Row, folded
from forkwright.programs.arguments import Interface
from forkwright.programs.program import Call
from forkwright.protocol.errors import InputError


class Binder(Protocol):
    @property
    def wanted(self) -> Collection[str]:
        """The fields that it looks for."""

    def bind(self, row: Row) -> Call[Any]:
        """Or `InputError`, for a row that does not fit."""


class ByName:
    """Fields go to the parameters of like names, and those that no parameter names are left out."""

    def __init__(self, interface: Interface[Any], fixed: dict[str, Any]) -> None:
        self._interface = interface
        self._fixed = fixed
        schema = interface.arguments_schema
        if unknown := sorted(fixed.keys() - schema["properties"].keys()):
            raise InputError(f"--args names {unknown[0]!r}, which is no parameter of the program")
        self._schemas = {name: one for name, one in schema["properties"].items() if name not in fixed}
        self._required = [name for name in schema["required"] if name not in fixed]
        self.wanted = list(self._schemas)

    def bind(self, row: Row) -> Call[Any]:
        return self._interface.bind(self._fixed | self._arguments(row))

    def _arguments(self, row: Row) -> dict[str, Any]:
        arguments = {name: row.data[key] for name in self._schemas if (key := field_named(name, row))}
        missing = [name for name in self._required if name not in arguments]
        if len(self._required) == 1 and missing and self._takes_whole(missing[0], row):
            return {missing[0]: row.data}
        if missing:
            raise InputError(f"it has no field {missing[0]!r}{listing(row)}")
        return self._from_cells(arguments) if row.is_text else arguments

    def _takes_whole(self, name: str, row: Row) -> bool:
        return not isinstance(row.data, dict) or self._schemas[name].get("type") == "object"

    def _from_cells(self, cells: dict[str, str]) -> dict[str, Any]:
        """An empty cell leaves a parameter its default. Lists and objects are written in cells as JSON."""
        arguments: dict[str, Any] = {
            name: cell for name, cell in cells.items() if cell or name in self._required
        }
        for name, cell in arguments.items():
            if not _may_be_text(self._schemas[name]):
                with suppress(ValueError, RecursionError):
                    arguments[name] = json.loads(cell or "null")
        return arguments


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
