"""`NAME.resume`, which identifies the job that wrote the output file `NAME`."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple, Self

from forkwright.protocol.errors import InputError

FORMAT_VERSION = 2

Job = dict[str, Any]
"""Every setting that affects the results, keyed by the name that error messages use for it."""

_NONE_IF_ABSENT = dict.fromkeys(["set of examples", "--keep", "output format"])
"""Settings that older files do not record, since they could not be given."""


class ResumeError(InputError):
    def __init__(self, output: Path, reason: str) -> None:
        super().__init__(f"Cannot add to {output}: {reason}. Choose another --output, or pass --overwrite")


def manifest_path(output: Path) -> Path:
    return Path(f"{output}.resume")


class Manifest(NamedTuple):
    output: Path
    job: Job
    version: int = FORMAT_VERSION

    @classmethod
    def read(cls, output: Path) -> Self:
        path = manifest_path(output)
        try:
            stored = json.loads(path.read_bytes())
            if stored["version"] in (1, FORMAT_VERSION):
                return cls(output, _NONE_IF_ABSENT | dict(stored["job"]), stored["version"])
        except (OSError, ValueError, KeyError, TypeError):
            raise ResumeError(output, f"it has no readable {path.name} to say what wrote it") from None
        raise ResumeError(output, f"its format, version {stored['version']}, is from a later Forkwright")

    def write(self) -> None:
        path = manifest_path(self.output)
        try:
            with path.open("w", encoding="utf-8") as file:
                json.dump({"version": self.version, "job": self.job}, file, indent=2)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}") from None

    def check(self, job: Job) -> None:
        """Raises if a setting that both jobs record differs."""
        if changed := [name for name in self.job if name in job and self.job[name] != job[name]]:
            described = " and ".join(self._describe(name) for name in changed)
            raise ResumeError(self.output, f"it was written with another {described}")

    def _describe(self, name: str) -> str:
        """A flag is given with its old value. The other settings are digests."""
        old = "not given" if self.job[name] is None else json.dumps(self.job[name], ensure_ascii=False)
        return f"{name} ({old:.60})" if name.startswith("--") else name
