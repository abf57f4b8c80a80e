"""Rows from JSON Lines, and from a JSON array of any length."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from forkwright.cli.batch.readers.row import Row
from forkwright.cli.batch.readers.text import NOT_UTF8, has_invalid_bytes
from forkwright.protocol.errors import InputError

_CHUNK = 1 << 16
_MAX_VALUE_LENGTH = 1 << 26
_SPACE = re.compile(r"[ \t\r\n]*")


def line_rows(file: TextIO) -> Iterator[Row]:
    for number, line in enumerate(file, 1):
        # Files that were joined with `cat` have a byte-order mark in the middle.
        if text := line.lstrip("\ufeff").strip():
            try:
                yield _row(number, json.loads(text), text)
            except (ValueError, RecursionError) as error:
                yield Row(number, fault=f"not JSON: {_reason(error)}")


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
        raise InputError(f"line {reader.line}: there is more after the array")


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
                data, end = json.JSONDecoder().raw_decode(self._text, self._position)
            except (ValueError, RecursionError) as error:
                line = self.line + self._text.count(
                    "\n", self._position, getattr(error, "pos", self._position)
                )
                if not self._read_more():
                    raise InputError(f"line {line}: not JSON: {_reason(error)}") from None
                continue
            # A number at the end of the buffer may continue in the next chunk.
            if end + 2 < len(self._text) or not self._read_more():
                row = _row(self.line, data, self._text[self._position : end])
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


def _row(line: int, data: Any, text: str) -> Row:
    return Row(line, fault=NOT_UTF8) if has_invalid_bytes(text) else Row(line, data)


def _reason(error: Exception) -> str:
    return error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else str(error)
