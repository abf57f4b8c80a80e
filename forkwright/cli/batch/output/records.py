"""What the output says of a row."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

import forkwright as fw
from forkwright.cli.batch.binding.binder import field_named, missing_field
from forkwright.cli.batch.output.formats import Record
from forkwright.cli.batch.readers.row import Row
from forkwright.programs.schemas.data import to_data
from forkwright.protocol.errors import InputError

_OWN_KEYS = ("row", "value", "confidence", "fields", "error", "line")


@dataclass(frozen=True)
class Recorder:
    keep: tuple[str, ...] = ()
    """The input's fields to carry through."""
    has_confidence: bool = False

    def __post_init__(self) -> None:
        if taken := [name for name in self.keep if name in _OWN_KEYS]:
            raise InputError(f"--keep cannot carry {taken[0]!r}: the output has its own field of that name")

    def check(self, rows: list[Row]) -> None:
        """Raises if none of the first rows has a field to keep."""
        readable = [row for row in rows if not row.fault]
        for name in self.keep:
            if readable and not any(field_named(name, row) for row in readable):
                raise InputError(f"{readable[0].place}: {missing_field(name, readable[0])} (--keep)")

    def record(self, row: Row, result: fw.Result[Any]) -> Record:
        kept = ({"file": row.file} if row.file else {}) | {name: _field(row, name) for name in self.keep}
        return kept | {key: each for key, each in self._outcome(row, result).items() if key not in kept}

    def _outcome(self, row: Row, result: fw.Result[Any]) -> Record:
        error = result.error
        if error is None:
            try:
                return {"value": to_data(result.value)} | (_confidence(result) if self.has_confidence else {})
            except fw.Error as serialization_error:
                error = serialization_error
        message = str(error) if isinstance(error, fw.Error) else f"{type(error).__name__}: {error}"
        partial_text = {"text": error.text} if isinstance(error, fw.ConstraintError) else {}
        return {
            "error": f"{row.place}: {message}",
            **({} if row.file else {"line": row.line}),
            **partial_text,
        }


def _field(row: Row, name: str) -> Any:
    with suppress(InputError):
        if key := field_named(name, row):
            return row.data[key]
    return None


def _confidence(result: fw.Result[Any]) -> Record:
    details = result.details("value")
    fields = {
        pointer: msgspec.structs.asdict(each) | {"confidence": _rounded(each.confidence)}
        for pointer, each in details.fields.items()
    }
    return {"confidence": _rounded(details.confidence), "fields": fields}


def _rounded(confidence: float | None) -> float | None:
    return confidence and float(f"{confidence:.4g}")
