"""The rows of an input file, read one at a time."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from forkwright.cli.batch.readers.csv_layout import CsvLayout, find_layout
from forkwright.cli.batch.readers.csv_rows import csv_rows
from forkwright.cli.batch.readers.json_rows import array_rows, has_arrays_as_rows, line_rows
from forkwright.cli.batch.readers.notes import Notes
from forkwright.cli.batch.readers.row import Row
from forkwright.cli.batch.readers.text import open_text
from forkwright.hub.digests import file_digest
from forkwright.protocol.errors import InputError


class InputFile(NamedTuple):
    path: Path
    encoding: str | None
    wanted: Collection[str]
    """Expected column names, used to tell a CSV file's header from a title above it."""
    format: str | None = None
    delimiter: str | None = None
    header_row: int | None = None
    alias: str | None = None
    """What messages call it, if it is a copy."""

    @property
    def name(self) -> str:
        return self.alias or str(self.path)

    def digest(self) -> str:
        return file_digest(self.path)

    def rows(self, notes: Notes | None = None) -> Iterator[Row]:
        """Yields an unreadable row with its `fault` set. Raises only if an error affects later rows too."""
        notes = notes or Notes()
        with self.opened() as file:
            format = self._format(file, notes)
            if format == "csv":
                yield from csv_rows(file, self._layout(file), notes)
            else:
                file.seek(0)
                yield from line_rows(file) if format == "jsonl" else array_rows(file)

    def reading(self) -> dict[str, Any]:
        """How the file is split into rows, by flag, whether the flags were given or detected."""
        with self.opened() as file:
            format = self._format(file, Notes())
            delimiter, header_row, _ = self._layout(file) if format == "csv" else (None, None, None)
        return {"--format": format, "--delimiter": delimiter, "--header-row": header_row}

    @contextmanager
    def opened(self) -> Iterator[TextIO]:
        """Opens the file, and adds its name to any error in reading it."""
        with open_text(self.path, self.encoding) as file:
            try:
                yield file
            except (InputError, UnicodeError, OSError) as error:
                raise InputError(f"{self.name}: {error}") from None

    def _format(self, file: TextIO, notes: Notes) -> str:
        if self.format or self.delimiter or self.header_row:
            return self.format or "csv"
        start, suffix = file.read(65536).lstrip()[:1], self.path.suffix.lower()
        if suffix in (".csv", ".tsv") or not (suffix.endswith(("json", "jsonl")) or start in "[{"):
            return "csv"
        if suffix in (".jsonl", ".ndjson") and (start != "[" or has_arrays_as_rows(file, notes)):
            return "jsonl"
        return "json"

    def _layout(self, file: TextIO) -> CsvLayout:
        return find_layout(file, self.wanted, self.delimiter, self.header_row)
