"""Python types as JSON Schemas, and JSON text back as values of those types."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, get_args, get_origin

import msgspec
import pydantic

from forkwright.protocol.errors import ConstraintError, GrammarError


@dataclass(frozen=True)
class Shape:
    schema: dict[str, Any] | bool
    annotation: Any = Any
    validate: Callable[[str], Any] = json.loads

    def parse(self, text: str) -> Any:
        try:
            return self.validate(text)
        except (ValueError, msgspec.ValidationError) as error:
            raise ConstraintError(
                f"The value fits the schema, but its type refuses it: {error}", text
            ) from error


def shape_of(schema: Any) -> Shape:
    if isinstance(schema, bool | Mapping):
        return Shape(_as_json(schema))
    if isinstance(schema, str):
        raise GrammarError("schema must be a dict or a type, not a string: parse it with json.loads")
    try:
        return _shape_of_class(schema) if isinstance(schema, type) else _shape_of_type(schema)
    except (TypeError, ValueError, NameError, pydantic.PydanticUserError) as error:
        raise GrammarError(f"Cannot make a JSON Schema of {schema!r:.80}: {error}") from error


def _as_json(schema: bool | Mapping[str, Any]) -> dict[str, Any] | bool:
    """A copy, since the caller may change the original while the request is still queued."""
    try:
        copy: dict[str, Any] | bool = json.loads(json.dumps(schema, allow_nan=False, default=_as_dict))
    except (TypeError, ValueError, RecursionError) as error:
        raise GrammarError(f"The schema is not JSON: {error}") from None
    return copy


def _as_dict(value: object) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it holds {value!r:.60}")


def _shape_of_type(annotation: Any) -> Shape:
    if _holds_struct(annotation):
        return _shape_by_msgspec(annotation)
    try:
        adapter = pydantic.TypeAdapter(annotation)
    except pydantic.PydanticUserError as error:
        if error.code != "typed-dict-version":
            raise
        # Before Python 3.12 pydantic refuses typing's own TypedDict, which msgspec reads.
        return _shape_by_msgspec(annotation)
    return Shape(closed(adapter.json_schema()), annotation, adapter.validate_json)


def _shape_by_msgspec(annotation: Any) -> Shape:
    return Shape(closed(msgspec.json.schema(annotation)), annotation, msgspec.json.Decoder(annotation).decode)


# Only classes: `Literal["a", "b"]` equals `Literal["b", "a"]`, and a cache would confuse their kin.
_shape_of_class = lru_cache(256)(_shape_of_type)


def _holds_struct(annotation: Any) -> bool:
    origin = get_origin(annotation) or annotation
    is_struct = isinstance(origin, type) and issubclass(origin, msgspec.Struct)
    return is_struct or any(map(_holds_struct, get_args(annotation)))


def closed(schema: dict[str, Any]) -> dict[str, Any]:
    """A class ignores keys that it does not declare, so the model is not let spend tokens on them."""
    for definition in (schema, *schema.get("$defs", {}).values()):
        if definition.get("type") == "object" and "properties" in definition:
            definition.setdefault("additionalProperties", False)
    return schema
