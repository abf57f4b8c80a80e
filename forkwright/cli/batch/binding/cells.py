"""Converts a field's text to JSON data of its parameter's type, before pydantic would guess at it."""

import math
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from forkwright.cli.batch.binding.conventions import Conventions, Spelling
from forkwright.cli.batch.readers.row import Row
from forkwright.cli.batch.readers.text import parse_json
from forkwright.programs.schemas.navigation import listed
from forkwright.programs.schemas.notation import DATE_ORDER, DECIMAL_MARK
from forkwright.protocol.errors import InputError

_NUMERIC = {"integer", "number"}
_INFINITY = re.compile(r"[-+]?inf")
_UNIX_TIME = re.compile(r"\d{9,10}(\.\d+)?|\d{13}")
_ROUNDED_FROM = 10**11
"""From this size on, spreadsheets write a number with an exponent and drop its last digits."""


class Column:
    """A parameter, or a field of a model that takes the whole row."""

    def __init__(self, name: str, schema: dict[str, Any], definitions: dict[str, Any]) -> None:
        self._name = name
        options = list(_alternatives(schema, definitions))
        self._types = {option.get("type", "string") for option in options}
        strings = [option for option in options if option.get("type", "string") == "string"]
        dates = [option for option in strings if option.get("format") in ("date", "date-time")]
        enums = [option for option in strings if option.keys() & {"enum", "const"}]
        self._is_date = bool(dates)
        self._is_text = len(strings) > len(dates) + len(enums)
        self._members = [value for option in enums for value in option.get("enum", [option.get("const")])]

    def spelling(self, value: Any, row: Row) -> Spelling | None:
        """The readings of a value that is a number or a date written as text."""
        if self._is_text or not isinstance(value, str) or value in self._members:
            return None
        for convention, applies in ((DECIMAL_MARK, self._types & _NUMERIC), (DATE_ORDER, self._is_date)):
            if applies and (readings := convention.readings(value.strip())):
                # As a whole number, `1.000` is likelier to be a thousand, whatever the format.
                implies_point = row.implies_point and "number" in self._types
                return Spelling(row.line, self._name, value.strip(), convention, readings, implies_point)
        return None

    def convert(self, value: Any, row: Row, conventions: Conventions) -> Any:
        if spelling := self.spelling(value, row):
            reading = conventions.read(spelling)
            return self._number(reading, spelling.text) if isinstance(reading, Decimal) else reading
        if self._is_date and not self._is_text and not self._types & _NUMERIC:
            self._check_date(str(value))
        if self._is_text or not isinstance(value, str):
            return value
        if members := [member for member in self._members if _key(member) == _key(value)]:
            return members[0] if len(members) == 1 else value
        if row.is_text and value in ("", "null") and ("null" in self._types or not value):
            return None
        if self._types - {"null"} <= _NUMERIC and not _INFINITY.fullmatch(value):
            raise self._error(value, "is not a number")
        return self._from_json(value) if row.is_text else value

    def _number(self, number: Decimal, text: str) -> int | float | str:
        is_whole = number.as_tuple().exponent == 0
        if "number" not in self._types:
            if "e" in text.lower() and abs(number) >= _ROUNDED_FROM and not is_whole:
                raise self._error(text, "may have been rounded by a spreadsheet: write out all its digits")
            is_whole = number == int(number)
        if is_whole:
            return int(number)
        if math.isinf(number):
            raise self._error(text, "is too large")
        # As text, a number keeps the digits that a float would lose and a `Decimal` parameter needs.
        return float(number) if Decimal(repr(float(number))) == number else str(number)

    def _check_date(self, text: str) -> None:
        """pydantic takes any number as Unix time, which would put a spreadsheet's day count in 1970."""
        if DECIMAL_MARK.readings(text) and not _UNIX_TIME.fullmatch(text):
            raise self._error(text, "is a number, not a date: write it as in 2024-01-31")

    def _from_json(self, cell: str) -> Any:
        """A cell that is not JSON is left to validation, which accepts `TRUE` and `yes` for a boolean."""
        try:
            return parse_json(cell) if self._members or self._types != {"string"} else cell
        except InputError:
            raise
        except (ValueError, RecursionError):
            return cell

    def _error(self, text: str, problem: str) -> InputError:
        return InputError(f"its {self._name}, {text!r:.60}, {problem}")


def _alternatives(schema: Any, definitions: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Each has one type, or none."""
    schema = schema if isinstance(schema, dict) else {}
    for option in schema.get("anyOf") or schema.get("oneOf") or [schema]:
        option = option if isinstance(option, dict) else {}
        if reference := option.get("$ref"):
            name = reference.rpartition("/")[2]
            others = {key: value for key, value in definitions.items() if key != name}
            yield from _alternatives(definitions.get(name, {"type": "object"}), others)
        else:
            # A string's alternatives may hold only a `format`.
            kinds = listed(option, "type") or listed(schema, "type") or ["object"] * ("properties" in option)
            yield from [option | {"type": kind} for kind in kinds] or [option]


def _key(member: object) -> str:
    return str(member).strip().casefold()
