"""Python types as JSON Schemas, and JSON text back as values of those types."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import msgspec
import pydantic

from forkwright.programs.schemas.integers import with_plain_integers
from forkwright.programs.schemas.quote import QUOTE_META
from forkwright.programs.schemas.string_formats import TightSchemas
from forkwright.programs.schemas.typing_support import (
    is_pydantic_rule,
    is_struct,
    parts_of,
    with_backported_typed_dicts,
)
from forkwright.protocol.errors import ConstraintError, GrammarError


@dataclass(frozen=True)
class ValueType:
    """A value's JSON Schema, with the function that parses JSON text into the value."""

    schema: dict[str, Any] | bool
    annotation: Any = Any
    decode: Callable[[str], Any] = json.loads
    to_json: Callable[[str], str] = str
    """For text that `decode` takes but that is not JSON, such as the label of an enum's member."""

    def validate(self, text: str) -> Any:
        """The value of JSON text. Raises whatever the type's own validation raises."""
        return self.decode(with_plain_integers(text, self.schema))

    def parse(self, text: str) -> Any:
        try:
            return self.validate(text)
        except Exception as error:  # A user's validator may raise anything.
            raise ConstraintError(
                f"The value fits the schema, but its type refuses it: {error}", text
            ) from error


def value_type_of(schema: Any) -> ValueType:
    if isinstance(schema, bool | Mapping):
        return ValueType(_as_json(schema))
    if isinstance(schema, str):
        raise GrammarError("schema must be a dict or a type, not a string: parse it with json.loads")
    try:
        if isinstance(schema, pydantic.TypeAdapter):
            return _from_pydantic(schema)
        return _from_class(schema) if isinstance(schema, type) else _from_annotation(schema)
    except (TypeError, ValueError, NameError, pydantic.PydanticUserError) as error:
        raise GrammarError(f"Cannot make a JSON Schema of {schema!r:.80}: {error}") from error


def _as_json(schema: bool | Mapping[str, Any]) -> dict[str, Any] | bool:
    """Copy the schema, since the caller may change the original while the request is queued."""
    try:
        copy: dict[str, Any] | bool = json.loads(json.dumps(schema, allow_nan=False, default=_as_dict))
    except (TypeError, ValueError, RecursionError) as error:
        raise GrammarError(f"The schema is not JSON: {error}") from None
    return copy


def _as_dict(value: object) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it holds {value!r:.60}")


def _from_annotation(annotation: Any) -> ValueType:
    parts = (part for part in parts_of(annotation) if part is not QUOTE_META)
    if any(is_struct(part) or isinstance(part, msgspec.Meta) for part in parts):
        return _from_msgspec(annotation)
    for spelling in (annotation, with_backported_typed_dicts(annotation, {})):
        try:
            return _from_pydantic(pydantic.TypeAdapter(spelling), annotation)
        except pydantic.PydanticUserError as error:
            if error.code != "typed-dict-version":
                raise
    return _from_msgspec(annotation)


def _from_pydantic(adapter: pydantic.TypeAdapter[Any], annotation: Any = Any) -> ValueType:
    schema = adapter.json_schema(schema_generator=TightSchemas)
    return ValueType(closed(schema), annotation, adapter.validate_json)


def _from_msgspec(annotation: Any) -> ValueType:
    if ignored := list(filter(is_pydantic_rule, parts_of(annotation))):
        raise TypeError(f"msgspec reads this type, and would ignore {ignored[0]!r:.80}: use msgspec.Meta")
    return ValueType(
        closed(msgspec.json.schema(annotation)), annotation, msgspec.json.Decoder(annotation).decode
    )


# Only classes are cached: `Literal["a", "b"]` equals `Literal["b", "a"]`, but their schemas differ in order.
_from_class = lru_cache(256)(_from_annotation)


def closed(schema: dict[str, Any]) -> dict[str, Any]:
    """Forbid undeclared keys in objects: the class would drop them, so generating them wastes tokens."""
    for definition in (schema, *schema.get("$defs", {}).values()):
        if definition.get("type") == "object" and "properties" in definition:
            definition.setdefault("additionalProperties", False)
    return schema
