"""The output file, which also records a batch's progress.

Records are written whole and in row order, so their count says where to resume.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path

from forkwright.cli.batch.output.formats import Format, JsonLines, Record
from forkwright.cli.batch.output.manifest import Job, Manifest, ResumeError
from forkwright.protocol.errors import InputError


class OutputFile:
    """Locks the file and counts its rows. It changes nothing until `begin`, so a refusal loses nothing."""

    def __init__(self, path: Path, overwrite: bool, format: Format) -> None:
        self._format = format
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
                if self.manifest.job["output format"] is None:  # Version 1 wrote JSON Lines under any name.
                    self._format = JsonLines()
                self._count_rows()
        except BaseException:
            self.close()
            raise

    def begin(self, job: Job) -> None:
        """Removes what follows the rows that are kept: a line that a crash cut off, or everything."""
        with self._write_errors():
            self._file.truncate(self._length)
        if not self.manifest:
            Manifest(self._path, job | {"output format": self._format.name}).write()
        if not self._length:
            self._append(self._format.header)

    def write(self, record: Record) -> None:
        self._append(self._format.encode({"row": self.rows + 1} | record))
        self.rows += 1
        self.failures += "error" in record

    def close(self) -> None:
        with self._write_errors():
            self._file.close()

    def _append(self, data: bytes) -> None:
        rest = data
        with self._write_errors():
            try:
                while rest:
                    rest = rest[self._file.write(rest) :]
            except OSError:
                with suppress(OSError):  # If this fails too, the next run removes the partial record.
                    self._file.truncate(self._length)
                raise
        self._length += len(data)

    def _count_rows(self) -> None:
        with self._write_errors(), self._path.open("rb") as file:
            records = self._format.whole(file)
            if self._format.header and (header := next(records, b"")):
                if header != self._format.header:
                    raise ResumeError(self._path, "it has other columns")
                self._length += len(header)
            for stored in records:
                self.failures += self._is_error(stored)
                self._length += len(stored)
                self.rows += 1

    def _is_error(self, stored: bytes) -> bool:
        with suppress(ValueError):
            row, is_error = self._format.identify(stored)
            if row == self.rows + 1:
                return is_error
        raise ResumeError(self._path, f"it has been edited: row {self.rows + 1} is not in its place")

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
