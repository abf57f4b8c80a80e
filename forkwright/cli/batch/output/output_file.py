"""The output file, which also records a batch's progress.

Lines are written whole and in row order, so their count says where to resume. A manifest, `NAME.resume`,
identifies the job that wrote them.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any, BinaryIO

from forkwright.protocol.errors import InputError

FORMAT_VERSION = 1

Job = dict[str, Any]
"""Every setting that affects the results, keyed by the name that error messages use for it."""


class OutputFile:
    def __init__(self, path: Path, job: Job, overwrite: bool) -> None:
        self.rows = 0
        self.failures = 0
        self._path = path
        self._manifest = path.with_name(f"{path.name}.resume")
        try:
            self._file = path.open("a+b")
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}") from None
        try:
            _lock(self._file, path)
            if overwrite or not self._file.tell():
                self._start(job)
            else:
                self._check(job)
                self._resume()
        except BaseException:
            self.close()
            raise

    def write(self, record: dict[str, Any]) -> None:
        line = json.dumps({"row": self.rows + 1} | record, ensure_ascii=False) + "\n"
        try:
            # `backslashreplace` writes a lone surrogate as a valid JSON escape.
            self._file.write(line.encode(errors="backslashreplace"))
            self._file.flush()
        except OSError as error:
            raise InputError(f"Cannot write {self._path}: {error.strerror}") from None
        self.rows += 1
        self.failures += "error" in record

    def close(self) -> None:
        self._file.close()

    def _start(self, job: Job) -> None:
        self._file.truncate(0)
        with self._manifest.open("w", encoding="utf-8") as file:
            json.dump({"version": FORMAT_VERSION, "job": job}, file, indent=2)
            file.flush()
            os.fsync(file.fileno())

    def _check(self, job: Job) -> None:
        try:
            manifest = json.loads(self._manifest.read_bytes())
            version, stored = manifest["version"], dict(manifest["job"])
        except (OSError, ValueError, KeyError, TypeError):
            raise self._resume_error(
                f"it has no readable {self._manifest.name} to say what wrote it"
            ) from None
        if version != FORMAT_VERSION:
            raise self._resume_error(f"its format, version {version}, is from a later Forkwright")
        if changed := [name for name in stored if stored[name] != job.get(name)]:
            raise self._resume_error(f"it was written with another {' and '.join(changed)}")

    def _resume(self) -> None:
        """Counts the finished rows. A last line without a newline was cut off by a crash, and is removed."""
        self._file.seek(0)
        length = 0
        for line in self._file:
            if line.endswith(b"\n"):
                self._count(line)
                length += len(line)
        self._file.truncate(length)

    def _count(self, line: bytes) -> None:
        try:
            record = json.loads(line)
        except ValueError:
            record = None
        if not isinstance(record, dict) or record.get("row") != self.rows + 1:
            raise self._resume_error(f"it has been edited: line {self.rows + 1} does not hold that row")
        self.rows += 1
        self.failures += "error" in record

    def _resume_error(self, reason: str) -> InputError:
        return InputError(
            f"Cannot add to {self._path}: {reason}. Choose another --output, or pass --overwrite"
        )


def _lock(file: BinaryIO, path: Path) -> None:
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another run is writing {path}") from None
