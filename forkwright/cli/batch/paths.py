"""Checks a command's paths before anything is written."""

import os
from collections.abc import Iterable
from itertools import combinations, product
from pathlib import Path

from forkwright.protocol.errors import InputError


def check_paths(written: dict[str, Path | None], read: Iterable[tuple[str, Path]]) -> None:
    """Raises if a file cannot be written, or if it also has another role, such as `--input`."""
    targets = [(role, path) for role, path in written.items() if path]
    for _, path in targets:
        if os.path.isdir(path):
            raise InputError(f"Cannot write {path}: it is a folder")
        if not os.path.isdir(path.parent):
            raise InputError(f"Cannot write {path}: there is no such folder")
    for (role, path), (other_role, other_path) in [*combinations(targets, 2), *product(targets, read)]:
        if _identity(path) == _identity(other_path):
            raise InputError(f"{role} would overwrite {other_role}, {other_path}")


def _identity(path: Path) -> object:
    """Equal for any two paths to a file, through symbolic or hard links, even if it does not exist yet."""
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino
