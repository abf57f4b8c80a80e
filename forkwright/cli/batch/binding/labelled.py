"""Rows that have a text and its right value: examples, and the input of `eval`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from forkwright.cli.batch.binding.binder import Fields, field_named, missing_field
from forkwright.cli.batch.binding.conventions import Conventions
from forkwright.cli.batch.binding.document import DocumentField
from forkwright.cli.batch.readers.input_file import InputFile
from forkwright.cli.batch.readers.notes import Notes
from forkwright.cli.batch.readers.row import Row, normalize_name
from forkwright.programs.schemas.navigation import applied, properties
from forkwright.protocol.errors import InputError


class Labelled(NamedTuple):
    line: int
    text: str
    value: Any


class LabelReader:
    """The value is in the field `value`, or a record's fields each have a column of their own."""

    def __init__(self, schema: Any, field: str | None, conventions: Mapping[str, Any]) -> None:
        keywords = schema if isinstance(schema, dict) else {}
        definitions = keywords.get("definitions", {}) | keywords.get("$defs", {})
        self._whole = Fields({"properties": {"value": schema}, "required": ["value"]}, definitions)
        self._members = Fields({"properties": properties(applied([schema], schema))}, definitions)
        self._field = field
        self._conventions = conventions
        self.wanted = [field or "text", "value", *self._members.columns]

    def read(self, source: InputFile, notes: Notes) -> list[Labelled]:
        rows, conventions = list(source.rows(notes)), Conventions(self._conventions)
        for row in rows:
            fields, value = self._label(row)
            fields.observe(value, conventions)
        try:
            conventions.settle(notes)
            labelled = [self._labelled(row, conventions) for row in rows]
        except InputError as error:
            raise InputError(f"{source.name}, {error}") from None
        if not labelled:
            raise InputError(f"{source.name} has no rows")
        return labelled

    def _labelled(self, row: Row, conventions: Conventions) -> Labelled:
        try:
            if row.fault:
                raise InputError(row.fault)
            keys = [key for name in self._fields_of(row).columns if (key := field_named(name, row))]
            if not keys:
                raise missing_field("value", row)
            return Labelled(row.line, self._text(row, keys), self._value(row, conventions))
        except InputError as error:
            raise InputError(f"{row.place}: {error}") from None

    def _value(self, row: Row, conventions: Conventions) -> Any:
        fields, label = self._label(row)
        found = fields.converted(label, conventions)
        if fields is self._whole:
            return found["value"]
        if label is row:
            return found
        matched = {field_named(name, label) for name in found}
        return found | {key: each for key, each in label.data.items() if key not in matched}

    def _label(self, row: Row) -> tuple[Fields, Row]:
        """The fields to convert, and what holds them. A record in JSON may also spell a date in any way."""
        fields = self._fields_of(row)
        if fields is self._whole and isinstance(record := row.data.get("value"), dict):
            return self._members, row._replace(data=record)
        return fields, row

    def _fields_of(self, row: Row) -> Fields:
        keys = row.data if isinstance(row.data, dict) else {}
        whole = next((each for key, each in keys.items() if normalize_name(key) == "value"), ...)
        is_member = "value" in self._members.columns and not str(whole).startswith("{")
        return self._members if whole is ... or is_member else self._whole

    def _text(self, row: Row, labels: list[str]) -> str:
        """The labels are kept from the model, even where the whole row is the document."""
        field = self._field if self._field and field_named(self._field, row) else None
        rest = {key: each for key, each in row.data.items() if key not in labels}
        return DocumentField(field).text(row._replace(data=rest))
