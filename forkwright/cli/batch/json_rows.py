"""Rows from JSON Lines, and from a JSON array of any length."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from forkwright.cli.batch.row import Row
from forkwright.cli.batch.text import NOT_UTF8, is_undecoded
from forkwright.protocol.errors import InputError

_CHUNK = 1 << 16
_LONGEST_VALUE = 1 << 26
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
    window = _Window(file)
    if not window.skip("["):
        while window.peek():
            yield window.value()
        return
    while not window.skip("]"):
        yield window.value()
        if not window.skip(",") and window.peek() != "]":
            raise InputError(f"line {window.line}: not JSON: a comma or a closing bracket is missing")
    if window.peek():
        raise InputError(f"line {window.line}: there is more after the array")


class _Window:
    """The unread text of a file, of which only a part is in memory."""

    def __init__(self, file: TextIO) -> None:
        self.line = 1
        self._file = file
        self._text = ""
        self._at = 0

    def peek(self) -> str:
        """The next character that is not white space; nothing at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._move(space.end() if space else self._at)
            if self._at < len(self._text) or not self._widen():
                return self._text[self._at : self._at + 1]

    def skip(self, character: str) -> bool:
        if is_there := self.peek() == character:
            self._at += 1
        return is_there

    def value(self) -> Row:
        self.peek()
        while True:
            try:
                data, end = json.JSONDecoder().raw_decode(self._text, self._at)
            except (ValueError, RecursionError) as error:
                line = self.line + self._text.count("\n", self._at, getattr(error, "pos", self._at))
                if not self._widen():
                    raise InputError(f"line {line}: not JSON: {_reason(error)}") from None
                continue
            # A number at the window's edge may go on past it.
            if end + 2 < len(self._text) or not self._widen():
                row = _row(self.line, data, self._text[self._at : end])
                self._move(end)
                return row

    def _move(self, end: int) -> None:
        self.line += self._text.count("\n", self._at, end)
        self._at = end

    def _widen(self) -> bool:
        held = len(self._text) - self._at
        if more := self._file.read(max(held, _CHUNK)) if held < _LONGEST_VALUE else "":
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)


def _row(line: int, data: Any, text: str) -> Row:
    return Row(line, fault=NOT_UTF8) if is_undecoded(text) else Row(line, data)


def _reason(error: Exception) -> str:
    return error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else str(error)
