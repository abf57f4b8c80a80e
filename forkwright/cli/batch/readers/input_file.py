"""The rows of an input file, read one at a time."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from forkwright.cli.batch.readers.csv_rows import csv_rows
from forkwright.cli.batch.readers.json_rows import array_rows, line_rows
from forkwright.cli.batch.readers.row import Row
from forkwright.cli.batch.readers.text import open_text
from forkwright.protocol.errors import InputError


class InputFile(NamedTuple):
    path: Path
    encoding: str | None
    wanted: Collection[str]
    """Expected column names, used to tell a CSV file's header from a title above it."""

    def rows(self) -> Iterator[Row]:
        """Yields an unreadable row with its `fault` set. Raises only if an error affects later rows too."""
        with open_text(self.path, self.encoding) as file:
            try:
                start = file.read(65536).lstrip()[:1]
                file.seek(0)
                suffix = self.path.suffix.lower()
                if suffix in (".csv", ".tsv") or not (suffix.endswith(("json", "jsonl")) or start in "[{"):
                    yield from csv_rows(file, self.wanted)
                elif suffix in (".jsonl", ".ndjson") and start != "[":
                    yield from line_rows(file)
                else:
                    yield from array_rows(file)
            except (InputError, UnicodeError) as error:
                raise InputError(f"{self.path}: {error}") from None
