"""Reads rows from CSV. It detects the delimiter, and skips any lines above the header."""

import csv
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple, TextIO

from forkwright.cli.batch.readers.row import Row, normalize_name
from forkwright.cli.batch.readers.text import NOT_UTF8, has_invalid_bytes
from forkwright.protocol.errors import InputError

_DELIMITERS = ",;\t|"
_SAMPLE_RECORDS = 50
_MAX_HEADER_WORDS = 2
_MAX_CELL_LENGTH = 1 << 26


class _Record(NamedTuple):
    line: int
    cells: list[str]
    fault: str | None = None


class _Layout(NamedTuple):
    """A candidate delimiter and header. The first three fields rank candidates: the highest is chosen."""

    names_found: int
    matching_records: int
    width: int
    delimiter: str
    header: _Record


def csv_rows(file: TextIO, wanted: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_LENGTH))
    layouts = [layout for delimiter in _DELIMITERS if (layout := _layout(file, delimiter, wanted))]
    if not layouts:
        return
    names_found, *_, delimiter, header = max(layouts, key=lambda layout: layout[:3])
    names = _names(header)
    if not names_found and len(names) == 1 and len(names[0].split()) > _MAX_HEADER_WORDS:
        # With one column, nothing else tells a header from a title or from the first row.
        raise InputError(
            f"line {header.line}: {names[0]!r:.40} does not look like a header: "
            f"put one above the rows, such as {next(iter(wanted), 'text')!r}"
        )
    for record in _records(file, delimiter):
        # Concatenated files repeat their header.
        if record.line > header.line and _cells(record) != names:
            yield _row(record, names)


def _records(file: TextIO, delimiter: str) -> Iterator[_Record]:
    """The file's non-empty records, from its start."""
    file.seek(0)
    reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        line = reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if reader.line_num > line:  # The reader has consumed later lines, which may be rows.
                raise InputError(f"line {line}: a quoted cell is not closed ({error})") from None
            yield _Record(line, [], f"its quotation marks do not pair up ({error})")
        else:
            if any(map(str.strip, cells)):
                yield _Record(line, cells)


def _layout(file: TextIO, delimiter: str, wanted: Collection[str]) -> _Layout | None:
    """The header is the record with the most wanted names, or else the first of at least the usual width."""
    sample: list[_Record] = []
    with suppress(InputError):
        sample += islice(_records(file, delimiter), _SAMPLE_RECORDS)
    if not (sample := [record for record in sample if record.cells]):
        return None
    keys = set(map(normalize_name, wanted))
    widths = Counter(len(_cells(record)) for record in sample)
    usual = max(widths, key=lambda width: (widths[width], width))

    def names_found(record: _Record) -> int:
        return len(keys.intersection(normalize_name(cell) for cell in record.cells if len(cell) < 100))

    header = max(sample, key=lambda record: (names_found(record), len(_cells(record)) >= usual))
    width = len(header.cells)
    matching = sum(len(record.cells) == width for record in sample) if width > 1 else 0
    return _Layout(names_found(header), matching, width, delimiter, header)


def _cells(record: _Record) -> list[str]:
    """The record's cells, stripped, and without the trailing empty cells that spreadsheets write."""
    cells = [cell.strip().replace("\r\n", "\n") for cell in record.cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _names(header: _Record) -> list[str]:
    names = _cells(header)
    if any(map(has_invalid_bytes, names)):
        raise InputError(NOT_UTF8)
    if repeated := [name for name, times in Counter(names).items() if name and times > 1]:
        raise InputError(f"line {header.line}: two columns are named {repeated[0]!r}")
    return names


def _row(record: _Record, names: list[str]) -> Row:
    cells = _cells(record)
    if record.fault or any(map(has_invalid_bytes, cells)):
        return Row(record.line, fault=record.fault or NOT_UTF8)
    if len(cells) > len(names):
        return Row(
            record.line, fault=f"it has {len(cells)} cells under {len(names)} headings: is a cell unquoted?"
        )
    cells += [""] * (len(names) - len(cells))
    return Row(
        record.line, {name: cell for name, cell in zip(names, cells, strict=True) if name}, is_text=True
    )
