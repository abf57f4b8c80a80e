"""Splits CSV into records, each with its line number and its text."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple, TextIO

from forkwright.protocol.errors import InputError

DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"
"""For a file of one column, whose commas are text. The `csv` module needs some character."""

_MAX_CELL_LENGTH = 1 << 26


class Record(NamedTuple):
    line: int
    text: str
    delimiter: str
    cells: list[str]
    """Stripped, and without the trailing empty cells that spreadsheets write."""
    width: int
    """The number of cells, including trailing empty ones."""
    follows_blank: bool
    fault: str | None = None

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))

    @property
    def is_prose(self) -> bool:
        """Whether every delimiter could be punctuation: it is before a space or between digits."""
        mark = re.escape(self.delimiter)
        return not re.search(rf"\t|(?<!\d){mark}\S|{mark}[^\s\d]", self.text.rstrip(f"{self.delimiter} \r\n"))

    @property
    def is_comment(self) -> bool:
        return self.text.startswith(("#", "//", "sep=")) and self.is_prose

    @property
    def excerpt(self) -> str:
        return repr(self.text.strip()[:60])


def read_records(file: TextIO, delimiter: str, first_line: int = 1) -> Iterator[Record]:
    """The records from `first_line` on. A blank one has no cells."""
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_LENGTH))
    file.seek(0)
    consumed: list[str] = []

    def lines() -> Iterator[str]:
        for text in islice(file, first_line - 1, None):
            # Files that were joined with `cat` have a byte-order mark in the middle.
            consumed.append(text if consumed else text.removeprefix("\ufeff"))
            yield consumed[-1]

    reader = csv.reader(lines(), delimiter=delimiter, skipinitialspace=True, strict=True)
    follows_blank = False
    while True:
        line, fault = first_line + reader.line_num, None
        consumed.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if len(consumed) > 1:  # The reader has consumed later lines, which may be rows.
                raise InputError(f"line {line}: a quoted cell is not closed ({error})") from None
            cells, fault = list(consumed), f"its quotation marks do not pair up ({error})"
        record = Record(line, "".join(consumed), delimiter, _trimmed(cells), len(cells), follows_blank, fault)
        follows_blank = not record.cells
        yield record


def _trimmed(cells: list[str]) -> list[str]:
    cells = [cell.strip().replace("\r\n", "\n") for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells
