"""How output records are written: as JSON Lines, or as a table for a spreadsheet."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from forkwright.programs.schemas.navigation import applied, child, member_schemas, properties

Record = dict[str, Any]

_DOUBTFUL = 0.5
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"-\d+([.,]\d+)*")


class JsonLines:
    name: str | None = None
    """What the resume file records."""
    header = b""

    def encode(self, record: Record) -> bytes:
        # `backslashreplace` writes a lone surrogate as a valid JSON escape.
        return (json.dumps(record, ensure_ascii=False) + "\n").encode(errors="backslashreplace")

    def whole(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        """The stored records, without one that a crash cut off."""
        return (line for line in lines if line.endswith(b"\n"))

    def identify(self, stored: bytes) -> tuple[object, bool]:
        """A stored record's row number, and whether it is an error. Or raises `ValueError`."""
        record = json.loads(stored)
        return (record.get("row"), "error" in record) if isinstance(record, dict) else (None, False)


class Table:
    """A column for each field of the schema, and for each field of an object within it. Lists are JSON."""

    name: str | None = "csv"

    def __init__(self, schema: Any, kept: Sequence[str]) -> None:
        self._kept = ["row", *kept]
        self._paths = list(_paths([schema], schema, (), ()))
        last = ["confidence", "doubtful", "error"]
        names = (".".join(path) or "value" for path in self._paths)
        fields = [f"value.{name}" if name in (*self._kept, *last) else name for name in names]
        # Without the byte-order mark, Excel reads the file in the system's code page.
        self.header = "\ufeff".encode() + _line([*self._kept, *fields, *last])

    def encode(self, record: Record) -> bytes:
        values = [_at(record.get("value"), path) for path in self._paths]
        doubtful = [".".join(path) or "value" for path in self._paths if _is_doubtful(record, path)]
        last = [record.get("confidence"), ", ".join(doubtful), record.get("error")]
        return _line([*map(record.get, self._kept), *values, *last])

    def whole(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        record = b""
        for line in lines:
            record += line
            if line.endswith(b"\n") and record.count(b'"') % 2 == 0:  # A cell may have several lines.
                yield record
                record = b""

    def identify(self, stored: bytes) -> tuple[object, bool]:
        return int(stored.partition(b",")[0]), not stored.endswith(b',""\r\n')


Format = JsonLines | Table


def _paths(schemas: list[Any], root: Any, path: tuple[str, ...], outer: tuple[int, ...]) -> Iterator[Any]:
    """An object that is recursive, or that may have other keys, stays whole in one column."""
    options = applied(schemas, root)
    objects = tuple(id(one) for one in options if properties([one]))
    is_open = any(one.get("additionalProperties") or one.get("patternProperties") for one in options)
    has_scalars = any(
        one.get("type") in ("string", "number", "integer", "boolean", "array") for one in options
    )
    if not objects or is_open or has_scalars or set(objects) & set(outer):
        yield path
        return
    for name in properties(options):
        yield from _paths(member_schemas(options, name), root, (*path, name), outer + objects)


def _at(value: Any, path: tuple[str, ...]) -> Any:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def _is_doubtful(record: Record, path: tuple[str, ...]) -> bool:
    details = record.get("fields", {}).get("".join(child("", name) for name in path))
    return bool(details) and bool(
        details["overruled"] or details["conflicts"] or (details["confidence"] or 0) < _DOUBTFUL
    )


def _line(values: list[Any]) -> bytes:
    # All text is quoted, so that a spreadsheet that splits at semicolons finds no new cell inside it.
    csv.writer(line := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC).writerow(map(_cell, values))
    return line.getvalue().encode(errors="backslashreplace")


def _cell(value: Any) -> str | float:
    """A spreadsheet takes a cell that begins with an apostrophe as text."""
    if isinstance(value, str):
        return f"'{value}" if _FORMULA.match(value) and not _NUMBER.fullmatch(value) else value
    if type(value) in (int, float):
        return value  # type: ignore[no-any-return]
    return "" if value is None else json.dumps(value, ensure_ascii=False)
