"""Rows from JSON Lines, and from a JSON array of any length."""

import json
import re
from collections.abc import Iterator
from typing import TextIO

from forkwright.cli.batch.readers.notes import Notes
from forkwright.cli.batch.readers.row import Row
from forkwright.cli.batch.readers.text import NOT_UTF8, has_invalid_bytes, parse_json
from forkwright.protocol.errors import InputError

_CHUNK = 1 << 16
_MAX_VALUE_LENGTH = 1 << 26
_SPACE = re.compile(r"[ \t\r\n]*")


def has_arrays_as_rows(file: TextIO, notes: Notes) -> bool:
    """Whether a `.jsonl` file that starts with a bracket has a row on each line, or is one array."""
    file.seek(0)
    lines = map(str.strip, iter(lambda: file.readline(_MAX_VALUE_LENGTH), ""))
    first, second = (next(filter(None, lines), "") for _ in range(2))
    if second:
        return first[-1] not in "[{,:" and second[0] not in "]},"
    if not first[1:].lstrip().startswith(("{", "]")):
        raise InputError("its one array could be one row (--format jsonl) or a list of rows (--format json)")
    notes.add(1, "its one array is read as a list of rows. With --format jsonl it is one row")
    return False


def line_rows(file: TextIO) -> Iterator[Row]:
    for number, line in enumerate(file, 1):
        # Files that were joined with `cat` have a byte-order mark in the middle.
        if text := line.lstrip("\ufeff").strip():
            yield _row(number, text)


def array_rows(file: TextIO) -> Iterator[Row]:
    """The items of an array. Values that merely follow each other, as `jq` writes them, are rows too."""
    reader = _JsonReader(file)
    if not reader.skip("["):
        while reader.peek():
            yield reader.value()
        return
    while not reader.skip("]"):
        yield reader.value()
        if not reader.skip(",") and reader.peek() != "]":
            raise InputError(f"line {reader.line}: not JSON: a comma or a closing bracket is missing")
    if reader.peek():
        raise InputError(
            f"line {reader.line}: there is more after the array. If each line is a row, pass --format jsonl"
        )


class _JsonReader:
    """Parses JSON values from a file one at a time, keeping only a part of the file in memory."""

    def __init__(self, file: TextIO) -> None:
        self.line = 1
        self._file = file
        self._text = ""
        self._position = 0

    def peek(self) -> str:
        """The next character that is not whitespace, or an empty string at the end of the file."""
        while True:
            space = _SPACE.match(self._text, self._position)
            self._advance_to(space.end() if space else self._position)
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def skip(self, character: str) -> bool:
        if is_there := self.peek() == character:
            self._position += 1
        return is_there

    def value(self) -> Row:
        self.peek()
        while True:
            try:
                _, end = json.JSONDecoder().raw_decode(self._text, self._position)
            except (ValueError, RecursionError) as error:
                line = self.line + self._text.count(
                    "\n", self._position, getattr(error, "pos", self._position)
                )
                if not self._read_more():
                    raise InputError(f"line {line}: not JSON: {_reason(error)}") from None
                continue
            # A number at the end of the buffer may continue in the next chunk.
            if end + 2 < len(self._text) or not self._read_more():
                row = _row(self.line, self._text[self._position : end])
                self._advance_to(end)
                return row

    def _advance_to(self, end: int) -> None:
        self.line += self._text.count("\n", self._position, end)
        self._position = end

    def _read_more(self) -> bool:
        buffered = len(self._text) - self._position
        if more := self._file.read(max(buffered, _CHUNK)) if buffered < _MAX_VALUE_LENGTH else "":
            self._text, self._position = self._text[self._position :] + more, 0
        return bool(more)


def _row(line: int, text: str) -> Row:
    try:
        return Row(line, fault=NOT_UTF8) if has_invalid_bytes(text) else Row(line, parse_json(text))
    except InputError as error:
        return Row(line, fault=str(error))
    except (ValueError, RecursionError) as error:
        return Row(line, fault=f"not JSON: {_reason(error)}")


def _reason(error: Exception) -> str:
    return error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else str(error)
