"""Checks that run on the engine thread when a JSON value or property name is complete."""

import json
import math
from collections.abc import Hashable, Iterable, Sequence, Set
from dataclasses import dataclass
from typing import Any

from forkwright.grammar.quotes import Source
from forkwright.grammar.schema.document import Schema
from forkwright.grammar.schema.forms import Object, SchemaNode
from forkwright.grammar.schema.validation import Validator
from forkwright.grammar.work import WorkBudget

_STEPS = 50_000
_STEPS_PER_BYTE = 20


@dataclass(frozen=True, eq=False)
class Checks:
    """Each check returns the reason for its failure, or None if it passes."""

    validator: Validator
    root: Schema
    source: Source | None = None

    def whole(self, text: bytes) -> str | None:
        return self._any_of(text, [[self.root]])

    def value(self, text: bytes, nodes: Sequence[SchemaNode]) -> str | None:
        return self._any_of(text, [node.terms for node in nodes])

    def name(self, name: str, earlier: Set[str], forms: Sequence[Object]) -> str | None:
        if name in earlier:
            return f"the property {name!r} is repeated"
        if not forms or not all(form.name_terms for form in forms):
            return None
        return self._any_of(json.dumps(name).encode(), [form.name_terms for form in forms])

    def identity(self, text: bytes) -> Hashable:
        """A key for `uniqueItems`, which is equal for values that JSON Schema considers equal."""
        try:
            return _frozen(_parse(text))
        except (ValueError, RecursionError):
            return text

    def _any_of(self, text: bytes, options: Iterable[Sequence[Schema]]) -> str | None:
        try:
            value = _parse(text)
        except (ValueError, RecursionError) as error:
            return f"the text is not sound JSON: {error}"
        work = WorkBudget(_STEPS + _STEPS_PER_BYTE * len(text))
        reason, source = None, self.source.text if self.source else None
        for terms in options:
            reasons = (self.validator.first_error(term, value, work, source) for term in terms)
            if (reason := next(filter(None, reasons), None)) is None:
                break
        return reason


def _parse(text: bytes) -> Any:
    """Parse JSON strictly: duplicate keys, non-finite numbers and lone surrogates are errors."""
    value = json.loads(text.decode(), object_pairs_hook=_object, parse_float=_finite, parse_constant=_finite)
    if b"\\u" in text:
        json.dumps(value, ensure_ascii=False).encode()  # Raises on a lone surrogate.
    return value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        raise ValueError("a property is repeated")
    return result


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


def _frozen(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((name, _frozen(member)) for name, member in value.items())
    if isinstance(value, list):
        return ("array", *map(_frozen, value))
    return isinstance(value, bool), value
