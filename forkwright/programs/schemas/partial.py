"""Partial values of a type, built from incomplete JSON during streaming."""

import dataclasses
import re
from collections.abc import Mapping
from enum import Enum
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec
import pydantic
import pydantic_core

from forkwright.programs.isolation import isolated
from forkwright.programs.schemas.typing_support import field_types

_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')


def partial_value(text: str, annotation: Any) -> Any:
    """Parse incomplete JSON into instances of the annotated classes, without validation.

    Strings grow as they are generated. Numbers and enum members appear only when complete, since "1" does not
    approximate "12". Missing fields are None, and so is a value that has not begun.
    """
    in_string = '"' in _STRING.sub("", text)
    try:
        whole = text if in_string else text.rstrip("0123456789+-.")
        with isolated():
            return _build(pydantic_core.from_json(whole, allow_partial="trailing-strings"), annotation)
    except Exception:  # A model's `model_post_init` still runs, and may raise anything.
        return None


def _build(data: Any, annotation: Any) -> Any:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _build(data, arguments[0])
    if origin in (Union, UnionType):
        choices = [choice for choice in arguments if choice is not NoneType]
        fitting = choices if len(choices) == 1 else [one for one in choices if _could_match(data, one)]
        return _build(data, fitting[0]) if fitting else data
    if origin is Literal:
        return data if data in arguments else None
    if isinstance(data, list) and len(arguments) == 1:
        return [_build(item, arguments[0]) for item in data]
    if isinstance(data, dict) and origin in (dict, Mapping) and arguments:
        return {key: _build(item, arguments[1]) for key, item in data.items()}
    return _build_class(data, annotation) if isinstance(annotation, type) else data


def _build_class(data: Any, kind: type[Any]) -> Any:
    if issubclass(kind, Enum):
        return next((member for member in kind if member.value == data), None)
    if issubclass(kind, pydantic.RootModel):
        return kind.model_construct(_build(data, kind.model_fields["root"].annotation))
    if not isinstance(data, dict):
        return data
    fields = {
        name: _build(data[key], annotation) if key in data else None
        for name, key, annotation in _fields(kind)
    }
    if issubclass(kind, pydantic.BaseModel):
        return kind.model_construct(**fields)
    if issubclass(kind, msgspec.Struct):
        return _struct(kind, fields) or data
    return _without_init(kind, fields) if dataclasses.is_dataclass(kind) else data


def _fields(kind: type[Any]) -> list[tuple[str, str, Any]]:
    """The name, JSON key and annotation of each field of a class."""
    if issubclass(kind, pydantic.BaseModel):
        return [
            (
                name,
                field.validation_alias if isinstance(field.validation_alias, str) else name,
                field.annotation,
            )
            for name, field in kind.model_fields.items()
        ]
    if issubclass(kind, msgspec.Struct):
        return [(field.name, field.encode_name, field.type) for field in msgspec.structs.fields(kind)]
    if dataclasses.is_dataclass(kind):
        hints = field_types(kind)
        return [(field.name, field.name, hints.get(field.name, Any)) for field in dataclasses.fields(kind)]
    return []


def _could_match(data: Any, kind: Any) -> bool:
    """Whether a partial object has only this class's keys, and prefixes of its `Literal` tags."""
    types = {key: annotation for _, key, annotation in _fields(kind)} if isinstance(kind, type) else {}
    if not (types and isinstance(data, dict) and data.keys() <= types.keys()):
        return False
    tags = {key: get_args(types[key]) for key in data if get_origin(types[key]) is Literal}
    return all(
        any(tag == data[key] or str(tag).startswith(str(data[key])) for tag in tags[key]) for key in tags
    )


def _struct(kind: type[msgspec.Struct], fields: dict[str, Any]) -> Any:
    try:
        return kind(**fields)
    except Exception:  # A Struct always runs its __post_init__, which may reject missing fields.
        return None


def _without_init(kind: type[Any], fields: dict[str, Any]) -> Any:
    instance = object.__new__(kind)
    for name, value in fields.items():
        object.__setattr__(instance, name, value)
    return instance
