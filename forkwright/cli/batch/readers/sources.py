"""Decides what `extract` reads: a file of rows, documents, a folder of them, or stdin."""

import os
import re
import shutil
import sys
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from pathlib import Path

from forkwright.cli.batch.readers.documents import Documents
from forkwright.cli.batch.readers.input_file import InputFile
from forkwright.cli.batch.readers.pictures import picture_kind
from forkwright.cli.batch.readers.row import normalize_name
from forkwright.protocol.errors import InputError

Source = InputFile | Documents

STDIN = Path("-")
_ROW_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson")
_SAMPLED_ROWS = 20
_HIDDEN = re.compile(r"\..*|~\$.*|desktop\.ini|thumbs\.db|.*:Zone\.Identifier", re.IGNORECASE)
"""Windows hides its own files by an attribute, which a copy loses."""


def spooled_stdin(folder: Path) -> Path:
    """A copy, since the input is read twice."""
    if sys.stdin is None or sys.stdin.isatty():
        raise InputError("Give --input or some text files, or pipe a text in")
    with (path := folder / "stdin").open("wb") as copy:
        shutil.copyfileobj(sys.stdin.buffer, copy)
    return path


def file_source(file: InputFile) -> Source:
    """A file's rows, if its name, a flag or its content says that it has any. Or else one document."""
    if picture_kind(file.path):
        return Documents(file.name, {file.name: file.path}, file.encoding)
    is_told = file.format or file.delimiter or file.header_row or file.path.suffix.lower() in _ROW_SUFFIXES
    if file.format != "text" and (is_told or not file.path.is_file() or _has_rows(file)):
        return file
    return Documents(file.name, {file.name: file.path}, file.encoding, is_assumed=not file.format)


def document_source(paths: Sequence[Path], like: InputFile, left_out: Collection[Path]) -> Documents:
    """Several files, or folders of them. A folder may also hold the command's own files, `left_out`."""
    if like.format not in (None, "text") or like.delimiter or like.header_row:
        raise InputError("Rows come from one file. Several files, or a folder, are read as documents")
    skipped = set(map(os.path.realpath, left_out))
    files = {str(file): file for path in paths for file in _files(path, skipped)}
    if like.format is None and (tables := [one for one in paths if one.suffix.lower() in _ROW_SUFFIXES]):
        raise InputError(f"{tables[0]} may have rows: give it alone, or pass --format text for one document")
    return Documents(str(paths[0]) if len(paths) == 1 else "the input", files, like.encoding)


def _files(path: Path, skipped: set[str]) -> Iterator[Path]:
    if not path.exists():
        raise InputError(f"Cannot read {path}: No such file or directory")
    if not path.is_dir():
        yield path
        return
    for folder, folders, names in os.walk(path, onerror=_refuse):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        files = (Path(folder, name) for name in _documents_among(set(names)))
        yield from (file for file in files if os.path.realpath(file) not in skipped)


def _documents_among(names: set[str]) -> list[str]:
    """Not hidden files, nor the output of an earlier job, which has its manifest beside it."""
    outputs = {each for name in names if f"{name}.resume" in names for each in (name, f"{name}.resume")}
    return sorted(name for name in names - outputs if not _HIDDEN.fullmatch(name))


def _refuse(error: OSError) -> None:
    raise InputError(f"Cannot read {error.filename}: {error.strerror}")


def _has_rows(file: InputFile) -> bool:
    """JSON does, and so does a table that has the wanted column, or whose every line fills its columns."""
    try:
        rows = list(islice(file.rows(), _SAMPLED_ROWS))
        delimiter = file.reading()["--delimiter"]
    except InputError:
        return False
    if not rows or not delimiter:
        return bool(rows)
    names = {normalize_name(name) for row in rows for name in row.data or ()}
    if names & set(map(normalize_name, file.wanted)):
        return True
    with file.opened() as text:
        lines = [line for line in islice(text, _SAMPLED_ROWS) if line.strip()]
    # Prose has a space after each comma.
    is_even = all(line.count(delimiter) > line.count(", ") * (delimiter == ",") for line in lines)
    return is_even and len(names) > 1 and not any(row.fault for row in rows)
