"""Chooses between the two readings of an ambiguous number or date."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from forkwright.cli.batch.readers.notes import Notes
from forkwright.programs.schemas.notation import DECIMAL_MARK, Convention
from forkwright.protocol.errors import InputError


class Spelling(NamedTuple):
    """A number or a date as the input has it."""

    line: int
    column: str
    text: str
    convention: Convention
    readings: dict[str, Any]
    implies_point: bool

    @property
    def is_ambiguous(self) -> bool:
        return len(set(self.readings.values())) > 1


class Conventions:
    """A flag decides. Without one, the column's other values do, if they agree. Otherwise it is an error."""

    def __init__(self, flags: Mapping[str, str | None]) -> None:
        self._flags = flags
        self._evidence: dict[tuple[str, str], dict[str, Spelling]] = defaultdict(dict)
        """By flag and column, and then by choice: the first value that only that choice can read."""
        self._ambiguous: dict[tuple[str, str], Spelling] = {}

    def observe(self, spelling: Spelling) -> None:
        key = spelling.convention.flag, spelling.column
        if len(spelling.readings) == 1:
            self._evidence[key].setdefault(next(iter(spelling.readings)), spelling)
        elif spelling.is_ambiguous:
            self._ambiguous.setdefault(key, spelling)

    def settle(self, notes: Notes) -> None:
        """Raises if an observed value is still ambiguous, and notes the evidence that settled the others."""
        for (flag, column), spelling in self._ambiguous.items():
            try:
                value = self.read(spelling)
            except InputError as error:
                raise InputError(f"line {spelling.line}: {error}") from None
            if not self._flags.get(flag):
                for proof in self._evidence[flag, column].values():
                    reason = f"line {proof.line} has {proof.text!r} ({flag})"
                    notes.add(spelling.line, f"{column} {spelling.text!r} is read as {value}, since {reason}")

    def read(self, spelling: Spelling) -> Any:
        flag, readings = spelling.convention.flag, spelling.readings
        if choice := self._flags.get(flag):
            if choice not in readings:
                raise InputError(f"its {spelling.column}, {spelling.text!r}, does not fit {flag} {choice}")
            return readings[choice]
        if not spelling.is_ambiguous:
            return next(iter(readings.values()))
        if len(evidence := self._evidence[flag, spelling.column]) == 1:
            return readings[next(iter(evidence))]
        if self._is_point(spelling):
            return readings["."]
        either = " or ".join(f"{value} ({flag} {choice})" for choice, value in readings.items())
        raise InputError(
            f"its {spelling.column}, {spelling.text!r}, could be {either}: pass one of these flags"
        )

    def _is_point(self, spelling: Spelling) -> bool:
        """Whether the format makes the point in `1.250` a decimal point, and no number contradicts that."""
        is_implied = spelling.convention is DECIMAL_MARK and spelling.implies_point and "." in spelling.text
        return is_implied and not any("," in choices for choices in self._evidence.values())
