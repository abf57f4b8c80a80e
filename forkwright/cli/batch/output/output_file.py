"""The output file, which also records a batch's progress.

Lines are written whole and in row order, so their count says where to resume.
"""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import Any

from forkwright.cli.batch.output.manifest import Job, Manifest, ResumeError
from forkwright.protocol.errors import InputError


class OutputFile:
    """Locks the file and counts its rows. It changes nothing until `begin`, so a refusal loses nothing."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        self.rows = 0
        self.failures = 0
        self.manifest: Manifest | None = None
        """The stored manifest, if this run resumes an earlier one."""
        self._path = path
        self._length = 0
        if path.exists() and not path.is_file():
            raise InputError(f"Cannot write {path}: --output must be a file, which a later run can resume")
        with self._write_errors():
            # A buffer would keep the bytes of a failed write, and fail again on closing.
            self._file = path.open("ab", buffering=0)
        try:
            _lock(self._file, path)
            if self._file.tell() and not overwrite:
                self.manifest = Manifest.read(path)
                self._count_rows()
        except BaseException:
            self.close()
            raise

    def begin(self, job: Job) -> None:
        """Removes what follows the rows that are kept: a line that a crash cut off, or everything."""
        with self._write_errors():
            self._file.truncate(self._length)
        if not self.manifest:
            Manifest(self._path, job).write()

    def write(self, record: dict[str, Any]) -> None:
        text = json.dumps({"row": self.rows + 1} | record, ensure_ascii=False) + "\n"
        # `backslashreplace` writes a lone surrogate as a valid JSON escape.
        line = rest = text.encode(errors="backslashreplace")
        with self._write_errors():
            try:
                while rest:
                    rest = rest[self._file.write(rest) :]
            except OSError:
                with suppress(OSError):  # If this fails too, the next run removes the partial line.
                    self._file.truncate(self._length)
                raise
        self._add(line, record)

    def close(self) -> None:
        with self._write_errors():
            self._file.close()

    def _count_rows(self) -> None:
        with self._write_errors(), self._path.open("rb") as file:
            for line in file:
                if line.endswith(b"\n"):
                    self._add(line, self._parse(line))

    def _parse(self, line: bytes) -> dict[str, Any]:
        with suppress(ValueError):
            if isinstance(record := json.loads(line), dict) and record.get("row") == self.rows + 1:
                return record
        raise ResumeError(self._path, f"it has been edited: line {self.rows + 1} does not hold that row")

    def _add(self, line: bytes, record: dict[str, Any]) -> None:
        self._length += len(line)
        self.rows += 1
        self.failures += "error" in record

    @contextmanager
    def _write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"Cannot write {self._path}: {error.strerror}") from None


def _lock(file: FileIO, path: Path) -> None:
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another run is writing {path}") from None
