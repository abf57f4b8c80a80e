"""Binds a row's fields to a program's parameters."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any, Protocol

from forkwright.cli.batch.binding.cells import Column
from forkwright.cli.batch.binding.conventions import Conventions
from forkwright.cli.batch.readers.notes import Notes
from forkwright.cli.batch.readers.row import Row, normalize_name
from forkwright.programs.interface import ProgramInterface
from forkwright.programs.state import Call
from forkwright.protocol.errors import InputError


class Binder(Protocol):
    @property
    def wanted(self) -> Collection[str]:
        """The names of the fields that `bind` looks for in a row."""

    def observe(self, row: Row) -> None:
        """Called for every row before any is bound, since one row can decide how another is read."""

    def settle(self, notes: Notes) -> None:
        """Called after the last `observe`. Raises `InputError` if the rows are ambiguous."""

    def bind(self, row: Row) -> Call[Any]:
        """The program call for a row. Raises `InputError` if the row does not fit the parameters."""


class ByName:
    """Binds each field to the parameter of the same normalized name, and ignores the other fields."""

    def __init__(
        self, interface: ProgramInterface[Any], fixed: dict[str, Any], flags: Mapping[str, Any] | None = None
    ) -> None:
        self._interface = interface
        self._fixed = fixed
        self._conventions = Conventions(flags or {})
        schema = interface.arguments_schema
        if unknown := sorted(fixed.keys() - schema["properties"].keys()):
            raise InputError(f"--args names {unknown[0]!r}, which is no parameter of the program")
        definitions = schema.get("$defs", {})
        self._parameters = Fields(schema, definitions, without=fixed)
        required = self._parameters.required
        self._whole_row_schema = schema["properties"][required[0]] if len(required) == 1 else None
        """If just one parameter is required, its schema. It takes the whole row when no field matches it."""
        self._model_fields = Fields(self._whole_row_schema or {}, definitions)
        self.wanted = [*self._parameters.columns, *self._model_fields.columns]

    def observe(self, row: Row) -> None:
        for fields in (self._parameters, self._model_fields):
            fields.observe(row, self._conventions)

    def settle(self, notes: Notes) -> None:
        self._conventions.settle(notes)

    def bind(self, row: Row) -> Call[Any]:
        return self._interface.bind(self._fixed | self._arguments(row))

    def _arguments(self, row: Row) -> dict[str, Any]:
        arguments, names = self._parameters.converted(row, self._conventions), list(self._parameters.columns)
        if missing := [name for name in self._parameters.required if name not in arguments]:
            return arguments | {missing[0]: self._whole_row(missing[0], row)}
        if names and row.data != {} and not any(field_named(name, row) for name in names):
            raise missing_field(names[0], row)  # Or every row would run on the same defaults.
        return arguments

    def _whole_row(self, name: str, row: Row) -> Any:
        schema = self._whole_row_schema
        if schema is None or (isinstance(row.data, dict) and schema.get("type") != "object"):
            raise missing_field(name, row)
        if not isinstance(row.data, dict):
            return self._parameters.columns[name].convert(row.data, row, self._conventions)
        fields = self._model_fields.converted(row, self._conventions)
        if schema.get("additionalProperties") is False:
            return fields
        # A mapping, or a model that allows extra fields, takes those that match no name too.
        matched = {field_named(each, row) for each in self._model_fields.columns}
        extra = schema.get("additionalProperties")
        return fields | {
            key: Column(key, extra, {}).convert(value, row, self._conventions)
            if isinstance(extra, dict)
            else value
            for key, value in row.data.items()
            if key not in matched
        }


class Fields:
    """The properties of an object's schema."""

    def __init__(
        self, schema: dict[str, Any], definitions: dict[str, Any], without: Iterable[str] = ()
    ) -> None:
        properties = {
            name: each for name, each in schema.get("properties", {}).items() if name not in without
        }
        self.columns = {name: Column(name, each, definitions) for name, each in properties.items()}
        self.required = [name for name in schema.get("required", ()) if name in properties]

    def observe(self, row: Row, conventions: Conventions) -> None:
        with suppress(InputError):  # `converted` reports it.
            for name, value in self.match(row).items():
                if spelling := self.columns[name].spelling(value, row):
                    conventions.observe(spelling)

    def converted(self, row: Row, conventions: Conventions) -> dict[str, Any]:
        return {
            name: self.columns[name].convert(each, row, conventions) for name, each in self.match(row).items()
        }

    def match(self, row: Row) -> dict[str, Any]:
        """The row's values, by property. An empty optional cell is omitted, to get its default."""
        values = {name: row.data[key] for name in self.columns if (key := field_named(name, row))}
        return {
            name: value for name, value in values.items() if not row.is_text or value or name in self.required
        }


def field_named(name: str, row: Row) -> str | None:
    keys: list[str] = list(row.data) if isinstance(row.data, dict) else []
    matches = [name] if name in keys else [key for key in keys if normalize_name(key) == normalize_name(name)]
    if len(matches) > 1:
        raise InputError(f"its fields {matches[0]!r} and {matches[1]!r} could both be {name!r}")
    return matches[0] if matches else None


def missing_field(name: str, row: Row) -> InputError:
    if not isinstance(row.data, dict):
        return InputError(f"it has no field {name!r}, since it is not an object")
    others = f", only {', '.join(map(repr, row.data)):.200}" if row.data else ""
    return InputError(f"it has no field {name!r}{others}")
