"""Validates values with jsonschema under a work budget, so that it is safe on the engine thread."""

import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from fractions import Fraction
from typing import Any

from jsonschema import Draft202012Validator, FormatChecker, ValidationError
from jsonschema.validators import extend

from forkwright.grammar.quotes import QUOTE_FORMAT
from forkwright.grammar.schema.document import Document, Keywords, Schema
from forkwright.grammar.work import WorkBudget, WorkBudgetExceeded

_Errors = Iterator[ValidationError]
_Keyword = Callable[[Any, Any, Any, Keywords], _Errors | None]

_work: ContextVar[WorkBudget] = ContextVar("work")
"""The current call's budget. jsonschema has no way to pass it to a keyword's function."""
_source: ContextVar[str | None] = ContextVar("source", default=None)
"""The text that the current call's quotes must stand in."""


class Validator:
    """Validates values against any subschema of the documents, whose namespaces must differ."""

    def __init__(self, *documents: Document) -> None:
        definitions = {
            name.rpartition("/")[2]: target for one in documents for name, target in one.targets.items()
        }
        self._validator = _Bounded({"$defs": definitions}, format_checker=FORMATS)

    def first_error(
        self, schema: Schema, value: Any, work: WorkBudget, source: str | None = None
    ) -> str | None:
        """The reason that the value is invalid, or None. Without a source, any string is a quote."""
        previous, previous_source = _work.set(work), _source.set(source)
        try:
            error = next(self._validator.evolve(schema=schema).iter_errors(value), None)
        except RecursionError:
            raise WorkBudgetExceeded("it nests too deeply") from None
        except OverflowError:
            return "a number is too large"
        finally:
            _work.reset(previous)
            _source.reset(previous_source)
        return error and f"{error.message[:200]} ({error.validator})"


def _pattern(validator: Any, pattern: str, value: Any, schema: Keywords) -> _Errors:
    if isinstance(value, str) and not _work.get().search(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _multiple_of(validator: Any, step: float, value: Any, schema: Keywords) -> _Errors:
    """Check `multipleOf` in decimals. jsonschema divides floats, and so rejects 19.99 for 0.01."""
    if type(value) in (int, float):
        remainder = (
            value % step if type(value) is type(step) is int else Fraction(str(value)) % Fraction(str(step))
        )
        if remainder:
            yield ValidationError(f"{value!r} is not a multiple of {step}")


def _pattern_properties(validator: Any, patterns: Keywords, value: Any, schema: Keywords) -> _Errors:
    for name in value if isinstance(value, dict) else ():
        for pattern, child in patterns.items():
            if _work.get().search(pattern, name):
                yield from validator.descend(value[name], child, path=name)


def _additional_properties(validator: Any, child: Schema, value: Any, schema: Keywords) -> _Errors:
    for name in value if isinstance(value, dict) else ():
        if not _declares(schema, name):
            yield from validator.descend(value[name], child, path=name)


def _unevaluated_properties(validator: Any, child: Schema, value: Any, schema: Keywords) -> _Errors:
    if isinstance(value, dict):
        others = {
            keyword: argument for keyword, argument in schema.items() if keyword != "unevaluatedProperties"
        }
        evaluated = set(_evaluated_names(validator, others, value))
        for name in value:
            if name not in evaluated:
                yield from validator.descend(value[name], child, path=name)


def _evaluated_names(validator: Any, schema: Schema, value: Keywords) -> Iterator[str]:
    if isinstance(schema, bool):
        return
    takes_all = "additionalProperties" in schema or "unevaluatedProperties" in schema
    yield from (name for name in value if takes_all or _declares(schema, name))
    for child in _applied(validator, schema, value):
        if validator.evolve(schema=child).is_valid(value):
            yield from _evaluated_names(validator, child, value)


def _applied(validator: Any, schema: Keywords, value: Keywords) -> Iterator[Schema]:
    for keyword in ("allOf", "anyOf", "oneOf"):
        yield from schema.get(keyword, ())
    yield from (child for name, child in schema.get("dependentSchemas", {}).items() if name in value)
    if "$ref" in schema:
        yield validator._resolver.lookup(schema["$ref"]).contents
    if "if" in schema:
        holds = validator.evolve(schema=schema["if"]).is_valid(value)
        yield from (schema["if"], schema.get("then" if holds else "else", True))


def _declares(schema: Keywords, name: str) -> bool:
    patterns = schema.get("patternProperties", ())
    return name in schema.get("properties", ()) or any(_work.get().search(one, name) for one in patterns)


def _counted(keyword: _Keyword) -> _Keyword:
    def run(validator: Any, argument: Any, value: Any, schema: Keywords) -> _Errors | None:
        _work.get().spend(2 + len(argument) // 8 if isinstance(argument, list) else 2)
        return keyword(validator, argument, value, schema)

    return run


def _formats() -> FormatChecker:
    """jsonschema's format checks, with IRIs checked as URIs because its optional IRI parser takes 0.1 s."""
    formats = FormatChecker(())
    for name, (test, _raises) in Draft202012Validator.FORMAT_CHECKER.checkers.items():
        formats.checks(name, raises=Exception)(test)
    for name in ("iri", "iri-reference"):
        formats.checks(name)(_as_uri(formats, name.replace("iri", "uri")))
    formats.checks(QUOTE_FORMAT)(_is_quote)
    return formats


def _is_quote(value: Any) -> bool:
    return not isinstance(value, str) or (source := _source.get()) is None or value in source


def _as_uri(formats: FormatChecker, name: str) -> Callable[[Any], bool]:
    def test(value: Any) -> bool:
        return not isinstance(value, str) or formats.conforms(re.sub("[\xa0-\ud7ff]", "%41", value), name)

    return test


FORMATS = _formats()
_KEYWORDS: dict[str, Any] = {
    **Draft202012Validator.VALIDATORS,
    "multipleOf": _multiple_of,
    "pattern": _pattern,
    "patternProperties": _pattern_properties,
    "additionalProperties": _additional_properties,
    "unevaluatedProperties": _unevaluated_properties,
}
_COUNTED = {name: _counted(run) for name, run in _KEYWORDS.items()}
_Bounded = extend(Draft202012Validator, _COUNTED)  # type: ignore[no-untyped-call]
