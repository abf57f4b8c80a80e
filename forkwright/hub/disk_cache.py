"""A bounded folder of files that can be made again: the start cache, and the radix cache's disk tier.

An entry is one file, which never changes once it has its name. It is safe to map into memory: a process that
has it open keeps its contents when another one replaces or evicts it.
"""

import errno
import functools
import hashlib
import json
import math
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec
from xxhash import xxh3_64_digest

from forkwright.protocol.errors import InputError

T = TypeVar("T")

FOLDER_VARIABLE = "FORKWRIGHT_START_CACHE"
LIMIT_VARIABLE = "FORKWRIGHT_START_CACHE_GB"

_DEFAULT_LIMIT_GB = "50"

# The folder is the user's choice, so files with any other name are left alone.
_OWN_NAME = re.compile(r"[a-z]+-[0-9a-f]{32}\.(entry|\w+\.partial)")

# A writer that has not written for this long was killed. If it was only suspended, it loses its entry.
_ABANDONED_SECONDS = 600


def file_identity(path: Path) -> tuple[str, int, int, int]:
    """What changes whenever the file does. The change time catches edits that keep the modification time."""
    status = path.stat()
    return str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def library_identity(*names: str) -> list[object]:
    """Installing a library changes the identity of its files, which is quicker to get than its version."""
    return [file_identity(Path(spec.origin)) for spec in map(find_spec, names) if spec and spec.origin]


@functools.cache
def source_digest(*packages: str) -> str:
    """Of our own source in these folders, so that no entry outlives the code that made it."""
    root = Path(__file__).parents[1]
    files = sorted(file for package in packages for file in (root / package).rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


@dataclass(frozen=True)
class DiskCache:
    """A folder of entries, bounded in bytes, from which the least recently used go first."""

    folder: Path
    limit: int
    limit_name: str = LIMIT_VARIABLE
    """The setting that gives the limit in gigabytes, for messages."""

    @classmethod
    def from_environment(cls) -> "DiskCache":
        caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        folder = os.environ.get(FOLDER_VARIABLE) or os.path.join(caches, "forkwright", "start")
        cache = cls(Path(os.path.expanduser(folder)), _limit_bytes())
        cache._remove_abandoned()
        return cache

    def name(self, kind: str, key: object) -> str:
        """The name of an entry. `kind` is a lower-case word, and `key` is JSON data.

        The key holds all that the contents depend on: the format's version, the source files' identities,
        options and the versions of libraries.
        """
        return f"{kind}-{hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:32]}"

    def has(self, name: str) -> bool:
        return os.path.exists(f"{self.folder}/{name}.entry")

    def mark_used(self, name: str, time_ns: int) -> None:
        with suppress(OSError):  # A read-only cache still serves.
            os.utime(self._path(name), ns=(time_ns, time_ns))

    def remove(self, name: str) -> None:
        _remove(self._path(name))

    def open(self, name: str) -> BinaryIO | None:
        """Open an entry and mark it as used, or return None. The caller checks that it is not damaged."""
        if not self.limit:
            return None
        try:
            file = self._path(name).open("rb")
        except OSError:
            return None
        if hasattr(os, "geteuid") and os.fstat(file.fileno()).st_uid != os.geteuid():
            file.close()
            return None
        self.mark_used(name, time.time_ns())
        return file

    @contextmanager
    def writing(self, name: str, size: int = 0) -> Iterator[BinaryIO]:
        """Write an entry of about `size` bytes, which appears when the block ends without an error.

        Raises `OSError` if the cache is off, cannot be written or has no room: callers go on without it.
        """
        self.make_room(size)
        with self.creating(name) as file:
            yield file
            file.flush()
            self._check_fits(os.fstat(file.fileno()).st_size)
            os.fsync(file.fileno())  # Otherwise a power cut could leave a whole-sized file of zeros.
        _evict(self._files(".entry"), self.limit)

    def make_room(self, size: int) -> None:
        self._check_fits(size)
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._remove_abandoned()
        entries = self._files(".entry")
        held = sum(status.st_size for _, status in entries)
        if (spare := held + shutil.disk_usage(self.folder).free - 2 * size) < 0:
            raise OSError(errno.ENOSPC, "it would take more than half of the disk's free space")
        _evict(entries, min(self.limit - size, spare))

    @contextmanager
    def creating(self, name: str) -> Iterator[BinaryIO]:
        """As `writing`, for a caller that has made room, and that can tell a damaged entry."""
        descriptor, partial = tempfile.mkstemp(".partial", f"{name}.", self.folder)
        try:
            with os.fdopen(descriptor, "w+b") as file:
                yield file
            os.replace(partial, self._path(name))
        finally:
            _remove(Path(partial))

    def load(self, name: str, kind: type[T]) -> T | None:
        """The value that `store` wrote, or None if it is missing, damaged or not of this type."""
        if file := self.open(name):
            with file, suppress(OSError, msgspec.DecodeError):
                checksum, data = file.read(8), file.read()
                if checksum == xxh3_64_digest(data):
                    return msgspec.msgpack.decode(data, type=kind)
        return None

    def store(self, name: str, value: object) -> None:
        """Write a value as an entry, if both the cache and MessagePack can take it."""
        with suppress(OSError, OverflowError, TypeError, UnicodeError):
            data = msgspec.msgpack.encode(value)
            with self.writing(name, len(data)) as file:
                file.writelines([xxh3_64_digest(data), data])

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.entry"

    def _check_fits(self, size: int) -> None:
        if not self.limit or size > self.limit:
            raise OSError(errno.EFBIG, f"it does not fit in {self.limit_name}={self.limit / 1e9:g}")

    def _remove_abandoned(self) -> None:
        for path, status in self._files(".partial"):
            if time.time() - status.st_mtime > _ABANDONED_SECONDS:
                _remove(path)

    def _files(self, suffix: str) -> list[tuple[Path, os.stat_result]]:
        files = []
        for path in self.folder.glob(f"*{suffix}") if os.path.isdir(self.folder) else ():
            if _OWN_NAME.fullmatch(path.name):
                with suppress(OSError):  # Another process may have removed it.
                    files.append((path, path.stat()))
        return files


def _evict(entries: list[tuple[Path, os.stat_result]], kept_bytes: int) -> None:
    """Partial files do not count, or one that a killed writer left could empty the folder."""
    for path, status in sorted(entries, key=lambda file: -file[1].st_mtime_ns):
        if status.st_size > kept_bytes:
            _remove(path)
        else:
            kept_bytes -= status.st_size


def _limit_bytes() -> int:
    text = os.environ.get(LIMIT_VARIABLE) or _DEFAULT_LIMIT_GB
    with suppress(ValueError):
        if 0 <= (limit := float(text) * 1e9) < math.inf:
            return int(limit)
    raise InputError(f"{LIMIT_VARIABLE} must be a number of gigabytes, or 0 for no cache, not {text!r}")


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
