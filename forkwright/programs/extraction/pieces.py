"""Splits a document that is longer than the context, and merges what was read from its pieces."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec.structs import replace

from forkwright.programs.extraction.reading import Reading
from forkwright.programs.extraction.task import Task, as_json
from forkwright.programs.schemas.navigation import child
from forkwright.protocol.errors import ContextLengthError
from forkwright.protocol.events import FieldDetails

_BREAKS = (r"\n\s*\n", r"\n", r"[.!?。]\s", r"\s")
_MOST_OVERLAP = 400
_SHORTEST = 32
_UNSEEN = 0.05
"""A factor on the rank of a value that is not in its piece. A piece without the fact makes one up."""
_CONFLICT = 0.1
"""Another piece's value is a conflict if its rank is at least this share of the chosen one's."""


class Piece(NamedTuple):
    start: int
    text: str


def split(text: str, fits: Callable[[str], bool], start: int = 0) -> list[Piece]:
    """Halve at paragraphs or sentences until each piece fits. Neighbours overlap, so no short fact is cut."""
    if fits(text):
        return [Piece(start, text)]
    if len(text) < _SHORTEST:
        raise ContextLengthError(
            "The context is too short for the schema, its answer and some of the document"
        )
    overlap = min(len(text) // 16, _MOST_OVERLAP)
    end = _break_in(text, len(text) // 2, 2 * overlap)
    resume = _break_in(text, end - 2 * overlap, overlap)
    return split(text[:end], fits, start) + split(text[resume:], fits, start + resume)


def _break_in(text: str, start: int, length: int) -> int:
    found = (re.compile(pattern).search(text, start, start + length) for pattern in _BREAKS)
    return next((one.end() for one in found if one), start)


class _Found(NamedTuple):
    """A value at a pointer of one piece's reading."""

    value: Any
    pointer: str
    reading: Reading
    piece: Piece

    def part(self, step: str | int) -> "_Found":
        return self._replace(value=self.value[step], pointer=child(self.pointer, step))

    @property
    def rank(self) -> float:
        is_seen = str(self.value).casefold().removesuffix(".0") in self.piece.text.casefold().replace(",", "")
        is_seen = is_seen or self.details().span is not None
        return self.reading.confidence_of(self.pointer) * (1 if is_seen else _UNSEEN)

    def details(self, inner: str = "") -> FieldDetails:
        details, start = self.reading.fields.get(self.pointer + inner, FieldDetails()), self.piece.start
        return replace(details, span=details.span and (start + details.span[0], start + details.span[1]))

    def fields(self) -> dict[str, FieldDetails]:
        """Its own details and those of its parts, by pointers relative to it."""
        below = [each for each in self.reading.fields if f"{each}/".startswith(f"{self.pointer}/")]
        return {inner: self.details(inner) for inner in (each.removeprefix(self.pointer) for each in below)}


def merge(task: Task, pieces: list[Piece], readings: list[Reading], document: str) -> Reading:
    """Lists are joined, and each other field takes its surest value. The rest are reported as conflicts."""
    if len(readings) == 1:
        return readings[0]
    found = [_Found(each.value, "", each, piece) for piece, each in zip(pieces, readings, strict=True)]
    fields: dict[str, FieldDetails] = {}
    value = _merge(found, "", fields)
    if task.fault(value, document):  # The fields may not go together, or a list may have grown too long.
        value = _choose(found, "", fields := {})
    confidence = fields[""].confidence or 0.0
    return Reading(value, confidence, {key: each for key, each in fields.items() if key or len(fields) == 1})


def _merge(found: list[_Found], pointer: str, fields: dict[str, FieldDetails]) -> Any:
    given = [one for one in found if one.value not in (None, "")] or found
    value: Any
    if all(isinstance(one.value, dict) for one in given):
        names = dict.fromkeys(name for one in given for name in one.value)
        members = {name: [one.part(name) for one in given if name in one.value] for name in names}
        value = {name: _merge(each, child(pointer, name), fields) for name, each in members.items()}
    elif all(isinstance(one.value, list) for one in given):
        value = [_choose([item], child(pointer, at), fields) for at, item in enumerate(_items(given))]
    else:
        return _choose(given, pointer, fields)
    parts = [
        fields[child(pointer, step)] for step in (value if isinstance(value, dict) else range(len(value)))
    ]
    chances = [part.confidence or 0.0 for part in parts] or [
        one.reading.confidence_of(one.pointer) for one in given
    ]
    fields[pointer] = FieldDetails(math.prod(chances), any(part.overruled for part in parts))
    return value


def _choose(found: list[_Found], pointer: str, fields: dict[str, FieldDetails]) -> Any:
    best = max(found, key=lambda one: one.rank)
    others = [one for one in found if one.value != best.value and one.rank >= _CONFLICT * best.rank]
    rivals = {as_json(one.value): one for one in sorted(others, key=lambda one: one.rank)}
    share = (best.rank + 1e-30) / (best.rank + sum(one.rank for one in rivals.values()) + 1e-30)
    fields |= {pointer + inner: details for inner, details in best.fields().items()}
    confidence, conflicts = (
        best.reading.confidence_of(best.pointer) * share,
        [one.value for one in rivals.values()],
    )
    fields[pointer] = replace(best.details(), confidence=confidence, conflicts=conflicts[::-1])
    return best.value


def _items(lists: list[_Found]) -> list[_Found]:
    """An item that two pieces both have is one item, unless its quotes stand in different places.

    Pages that are images do not overlap, so there a charge that is listed twice counts twice.
    """
    items: list[_Found] = []
    seen: set[object] = set()
    for each in lists:
        own = [each.part(index) for index in range(len(each.value))]
        keys = [(as_json(one.value), *(part.span for part in one.fields().values())) for one in own]
        items += [one for one, key in zip(own, keys, strict=True) if key not in seen]
        if each.piece.text or all(isinstance(one.value, str) for one in own):
            seen.update(keys)
    return items
