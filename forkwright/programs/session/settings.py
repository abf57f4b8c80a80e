"""The keyword arguments that every way of running a program takes."""

import os
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from forkwright.protocol.errors import InputError
from forkwright.protocol.operations import SessionOptions
from forkwright.protocol.sampling import Sampling, SamplingArguments

_SESSION_ARGUMENTS = ("adapter", "cache_salt", "priority")


class RunArguments(SamplingArguments, total=False):
    """The keyword arguments of `Client.run`. Sampling arguments are defaults for each `gen`."""

    timeout: float | None
    adapter: str | os.PathLike[str] | None
    cache_salt: str | None
    priority: int


@dataclass(frozen=True)
class RunSettings:
    """Validated `RunArguments`."""

    session: SessionOptions
    timeout: float | None

    @classmethod
    def of(cls, arguments: Mapping[str, Any], stream: bool = False, trace: bool = True) -> "RunSettings":
        sampling = {"logprobs": True, **arguments}
        timeout = sampling.pop("timeout", None)
        check_seconds("timeout", timeout)
        given = {name: sampling.pop(name) for name in _SESSION_ARGUMENTS if name in sampling}
        if isinstance(given.get("adapter"), os.PathLike):
            given["adapter"] = os.fspath(given["adapter"])
        try:
            session = msgspec.convert(given, SessionOptions)
        except msgspec.ValidationError as error:
            raise InputError(f"Bad argument: {error}") from None
        return cls(
            msgspec.structs.replace(session, defaults=Sampling.of(sampling), stream=stream, trace=trace),
            timeout,
        )

    def at(self, index: int) -> "RunSettings":
        """The settings for item `index` of a `map`."""
        return RunSettings(msgspec.structs.replace(self.session, index=index), self.timeout)


def check_seconds(name: str, value: object) -> None:
    if value is not None and not (isinstance(value, int | float) and 0 < value < threading.TIMEOUT_MAX):
        raise InputError(f"{name} must be a positive number of seconds, not {value!r}")
