"""Checks that a run whose manifest has format version 1 can resume.

Version 1 recorded the model only by name, and did not record the header. Its rule for finding the header
could skip rows, and an output that did so does not line up with the rows as they are read now.
"""

from collections.abc import Iterator
from itertools import islice, zip_longest
from typing import TextIO

from forkwright.cli.batch.output.manifest import Job, Manifest, ResumeError
from forkwright.cli.batch.readers.csv_header import HeaderFinder, usual_width
from forkwright.cli.batch.readers.csv_layout import sample_records
from forkwright.cli.batch.readers.csv_records import DELIMITERS, Record, read_records
from forkwright.cli.batch.readers.input_file import InputFile
from forkwright.cli.batch.readers.sources import Source

UNCHECKED = (
    "Its resume file has format version 1, so --max-tokens and the engine's options cannot be compared"
)


def check_version_1(manifest: Manifest, job: Job, model: str | None, source: Source, done: int) -> None:
    if not isinstance(source, InputFile):
        raise ResumeError(manifest.output, "its input was read as rows, as with --format csv")
    manifest.check(job | {"model": model or "served"})
    if job["--format"] != "csv":
        return
    with source.opened() as file:
        header = _header(file, HeaderFinder(source.wanted))
        lines = (row.line for row in source.rows())
        pairs = islice(zip_longest(_row_lines(file, header), lines), done)
        is_aligned = all(old == new for old, new in pairs)
    if not is_aligned:
        raise ResumeError(
            manifest.output, f"its rows are numbered from the header on line {header.line} (--header-row)"
        )


def _header(file: TextIO, finder: HeaderFinder) -> Record:
    """The record with the most wanted names, or else the first of at least the usual width."""
    candidates = []
    for delimiter in DELIMITERS:
        if sample := [record for record in sample_records(file, delimiter) if not record.fault]:
            usual = usual_width(sample)
            header = max(sample, key=lambda record: (finder.names(record), len(record.cells) >= usual))
            matching = sum(record.width == header.width > 1 for record in sample)
            candidates.append(((finder.names(header), matching, header.width), header))
    return max(candidates, key=lambda candidate: candidate[0])[1]


def _row_lines(file: TextIO, header: Record) -> Iterator[int]:
    for record in read_records(file, header.delimiter, header.line):
        if record.cells and record.cells != header.cells:
            yield record.line
