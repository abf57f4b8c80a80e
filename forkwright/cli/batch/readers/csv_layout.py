"""Finds a CSV file's delimiter and header, unless flags give them."""

import re
from collections.abc import Collection
from contextlib import suppress
from itertools import islice
from typing import NamedTuple, TextIO

from forkwright.cli.batch.readers.csv_header import HeaderFinder, is_headings
from forkwright.cli.batch.readers.csv_records import DELIMITERS, NO_DELIMITER, Record, read_records
from forkwright.protocol.errors import InputError

_SAMPLE_RECORDS = 50
_EXCEL_HINT = re.compile(r"sep=([^\"\r\n])\r?\n?")


class CsvLayout(NamedTuple):
    delimiter: str
    header_line: int
    is_assumed: bool = False
    """Whether the header is only the first plausible line: no flag gave it, and it has no wanted name."""


def find_layout(
    file: TextIO, wanted: Collection[str], delimiter: str | None, header_line: int | None
) -> CsvLayout:
    file.seek(0)
    if not delimiter and (hint := _EXCEL_HINT.fullmatch(file.readline(10))):
        delimiter = hint[1]
    samples = {each: sample_records(file, each, header_line or 1) for each in delimiter or DELIMITERS}
    if header_line:
        samples = {
            each: sample for each, sample in samples.items() if sample and sample[0].line == header_line
        }
        # Only a delimiter that splits the header is one.
        samples = {each: sample for each, sample in samples.items() if sample[0].width > 1} or samples
    if not any(samples.values()):
        # A quote that is open in the first record raises here.
        first = read_records(file, delimiter or DELIMITERS[0], header_line or 1)
        next((record for record in first if record.cells), None)
        raise InputError(
            f"--header-row {header_line} names a blank line" if header_line else "it has no rows"
        )
    finder = HeaderFinder(wanted)
    layouts = set()
    for each in _likely_delimiters(samples, finder):
        header = samples[each][0] if header_line else finder.find(samples[each])
        is_assumed = not (header_line or finder.names(header))
        layouts.add(CsvLayout(each if header.width > 1 else NO_DELIMITER, header.line, is_assumed))
    if len(layouts) > 1:
        raise _in_doubt(layouts)
    return layouts.pop()


def sample_records(file: TextIO, delimiter: str, first_line: int = 1) -> list[Record]:
    sample: list[Record] = []
    records = (record for record in read_records(file, delimiter, first_line) if record.cells)
    with suppress(InputError):  # The wrong delimiter misreads quotes. The right one raises again later.
        sample += islice(records, _SAMPLE_RECORDS)
    return sample


def _likely_delimiters(samples: dict[str, list[Record]], finder: HeaderFinder) -> list[str]:
    """Of the delimiters that reveal the most wanted names, those that split the most records."""
    split = {
        delimiter: [record for record in sample if record.width > 1 and not record.is_comment]
        for delimiter, sample in samples.items()
        if sample
    }
    names = {each: max(map(finder.names, filter(is_headings, split[each])), default=0) for each in split}
    named = _highest(names)
    by_records = _highest({each: len(split[each]) for each in named})
    # Commas in text can outnumber the true delimiter, so records are also counted without them.
    counts = {each: sum(not record.is_prose for record in split[each]) for each in named}
    by_cells = _highest(counts) if any(counts.values()) else []
    return [each for each in named if each in by_records or each in by_cells]


def _highest(scores: dict[str, int]) -> list[str]:
    return [key for key, score in scores.items() if score == max(scores.values())]


def _in_doubt(layouts: set[CsvLayout]) -> InputError:
    delimiters = sorted({layout.delimiter for layout in layouts} - {NO_DELIMITER})
    if len(delimiters) > 1:
        return InputError(f"the delimiter could be {' or '.join(map(repr, delimiters))}: pass --delimiter")
    return InputError(
        f"it could be one column, or cells between {delimiters[0]!r}: pass --header-row or --delimiter"
    )
