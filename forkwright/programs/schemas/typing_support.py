"""Inspects annotations, and rewrites those that pydantic cannot read."""

import dataclasses
import operator
import typing
from functools import reduce
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

import msgspec
import typing_extensions
from pydantic.fields import FieldInfo


def parts_of(annotation: Any) -> list[Any]:
    """Every type and piece of metadata in an annotation, recursively. pydantic models are not entered."""
    parts = [annotation]
    for part in parts:
        inner = [get_origin(part), *get_args(part), *field_types(part).values()]
        parts += [one for one in inner if not any(one is known for known in parts)]
    return parts


def with_backported_typed_dicts(annotation: Any, backports: dict[type, Any]) -> Any:
    """Redeclare each `typing.TypedDict` with typing_extensions, as pydantic needs before Python 3.12."""
    if typing.is_typeddict(annotation):
        if annotation not in backports:
            fields = field_types(annotation)
            backport = backports[annotation] = typing_extensions.TypedDict(annotation.__name__, fields)  # type: ignore[operator]
            backport.__doc__, backport.__required_keys__ = annotation.__doc__, annotation.__required_keys__
            for name, field in fields.items():
                backport.__annotations__[name] = with_backported_typed_dicts(field, backports)
        return backports[annotation]
    arguments = tuple(with_backported_typed_dicts(one, backports) for one in get_args(annotation))
    if all(map(operator.is_, arguments, get_args(annotation))):
        return annotation
    origin: Any = get_origin(annotation)
    if origin is UnionType:
        return reduce(operator.or_, arguments)
    return origin[arguments if len(arguments) > 1 else arguments[0]]


def is_struct(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, msgspec.Struct)


def is_pydantic_rule(part: object) -> bool:
    if isinstance(part, FieldInfo):
        return bool(part.metadata)
    return not isinstance(part, type) and type(part).__module__.startswith(("pydantic", "annotated_types"))


def field_types(kind: Any) -> dict[str, Any]:
    is_dataclass = isinstance(kind, type) and dataclasses.is_dataclass(kind)
    if not (is_dataclass or is_struct(kind) or typing_extensions.is_typeddict(kind)):
        return {}
    try:
        return get_type_hints(kind, localns={kind.__name__: kind}, include_extras=True)
    except NameError:  # pydantic or msgspec will resolve the name later, or report it.
        return dict(kind.__annotations__)
