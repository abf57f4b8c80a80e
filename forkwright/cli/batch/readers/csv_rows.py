"""Reads the rows below a CSV file's header. A line that does not become a row of its own gets a note."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import TextIO

from forkwright.cli.batch.readers.csv_layout import CsvLayout
from forkwright.cli.batch.readers.csv_records import Record, read_records
from forkwright.cli.batch.readers.notes import Notes
from forkwright.cli.batch.readers.row import Row
from forkwright.cli.batch.readers.text import NOT_UTF8, has_invalid_bytes
from forkwright.protocol.errors import InputError

_TOTALS = re.compile(r"((grand |sub-?)?totals?|sum):?", re.IGNORECASE)


def csv_rows(file: TextIO, layout: CsvLayout, notes: Notes) -> Iterator[Row]:
    _note_preamble(file, layout, notes)
    records = read_records(file, layout.delimiter, layout.header_line)
    header = next(records)
    _check_header(header)
    if layout.is_assumed:
        notes.add(header.line, f"taken as the header, {header.excerpt}. --header-row names another line")
    blanks = range(0)
    for record in records:
        if not record.cells:
            blanks = range(blanks.start if blanks else record.line, record.line + 1)
            continue
        for line in blanks:  # Those at the end of the file shift no row, and get no note.
            notes.add(line, "skipped as blank")
        blanks = range(0)
        if record.cells == header.cells:  # Concatenated files repeat their header.
            notes.add(record.line, "skipped as a repeat of the header")
        elif sorted(record.cells) == sorted(header.cells):
            notes.add(record.line, "taken as a repeat of the header, with the columns below in a new order")
            header = record
        elif fault := _fault(record, header):
            yield Row(record.line, fault=fault)
        else:
            for message in _oddities(record, header):
                notes.add(record.line, message)
            yield _row(record, header)


def _note_preamble(file: TextIO, layout: CsvLayout, notes: Notes) -> None:
    file.seek(0)
    for line, text in enumerate(islice(file, layout.header_line - 1), 1):
        if text.replace(layout.delimiter, "").strip():
            notes.add(line, f"skipped above the header, which is line {layout.header_line} (--header-row)")


def _check_header(header: Record) -> None:
    if has_invalid_bytes(header.text):
        raise InputError(NOT_UTF8)
    if header.fault:
        raise InputError(f"line {header.line}: {header.fault}")
    if repeated := [name for name, times in Counter(header.cells).items() if name and times > 1]:
        raise InputError(f"line {header.line}: two columns are named {repeated[0]!r}: rename one")


def _fault(record: Record, header: Record) -> str | None:
    cells, headings = len(record.cells), len(header.cells)
    if has_invalid_bytes(record.text):
        return NOT_UTF8
    if record.is_comment and record.width < headings:
        return "it looks like a comment, not a row"
    if cells > headings:
        return f"it has {cells} cells under {headings} headings: is a cell unquoted, or a heading missing?"
    return record.fault


def _oddities(record: Record, header: Record) -> Iterator[str]:
    """What is valid CSV, but is often a mistake."""
    if record.width < len(header.cells):
        yield "fewer cells than headings, so the last are taken as empty"
    if any(cell and not name for name, cell in zip(header.cells, record.cells, strict=False)):
        yield "a cell is left out, because its column has no heading"
    if len(header.cells) > 1 and _TOTALS.fullmatch(next(filter(None, record.cells))):
        yield "looks like totals, and is read as a row"
    _, *later_lines = re.split(r"[\r\n]+", record.text.strip())
    if any(line.count(record.delimiter) >= len(header.cells) - 1 for line in later_lines):
        yield "a quoted cell takes in later lines that could be rows. If they are, a quotation mark is stray"


def _row(record: Record, header: Record) -> Row:
    cells = record.cells + [""] * (len(header.cells) - len(record.cells))
    fields = {name: cell for name, cell in zip(header.cells, cells, strict=True) if name}
    return Row(record.line, fields, is_text=True, implies_point=record.delimiter == ",")
