"""Inspects Python types to decide how a compiled program can represent their values in JSON."""

import dataclasses
import enum
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import msgspec
import pydantic
from pydantic.json_schema import GenerateJsonSchema
from typing_extensions import is_typeddict

from forkwright.programs.schemas.value_types import ValueType, closed

_SCALARS = (str, int, float, bool, types.NoneType)
_CODE_IN_PYDANTIC = (
    "post_init",
    "custom_init",
    "computed_fields",
    "strip_whitespace",
    "to_lower",
    "to_upper",
)


class Json:
    """Stands for the type of a value generated from a plain JSON Schema."""


def bare(annotation: Any) -> Any:
    """Strip `Annotated` and `NewType` wrappers."""
    while True:
        if get_origin(annotation) is Annotated:
            annotation = get_args(annotation)[0]
        elif hasattr(annotation, "__supertype__"):
            annotation = annotation.__supertype__
        else:
            return annotation


def alternatives(annotation: Any) -> list[Any]:
    """The members of a union, with a `Literal`'s values as their types."""
    annotation = bare(annotation)
    if get_origin(annotation) is Literal:
        return list(dict.fromkeys(map(type, get_args(annotation))))
    if get_origin(annotation) in (Union, types.UnionType):
        return [one for member in get_args(annotation) for one in alternatives(member)]
    return [annotation]


def is_text(annotation: Any) -> bool:
    return set(alternatives(annotation)) == {str}


def is_unknown(annotation: Any) -> bool:
    return bare(annotation) in (Any, Json)


def is_enum(annotation: Any) -> bool:
    return isinstance(annotation, enum.EnumMeta)


def prints_as_json(annotation: Any) -> bool:
    """Whether formatting the value gives the same text as formatting its JSON data."""
    return all(map(_prints_as_json, alternatives(annotation)))


def _prints_as_json(one: Any) -> bool:
    if (get_origin(one) or one) in (list, dict):
        return all(map(prints_as_json, get_args(one))) and get_args(one)[:-1] in ((), (str,))
    return one in _SCALARS or is_unknown(one)


def attributes(annotation: Any) -> dict[str, tuple[str, Any]]:
    """A class's fields by their Python names, each with its key in JSON and its type."""
    cls = bare(annotation)
    if not isinstance(cls, type) or issubclass(cls, pydantic.RootModel):
        return {}
    if fields := getattr(cls, "__pydantic_fields__", None):
        return {
            name: (_key(name, field.validation_alias), field.annotation) for name, field in fields.items()
        }
    if issubclass(cls, msgspec.Struct) and not cls.__struct_config__.array_like:
        return {field.name: (field.encode_name, field.type) for field in msgspec.structs.fields(cls)}
    if dataclasses.is_dataclass(cls):
        hints = get_type_hints(cls)
        return {field.name: (field.name, hints[field.name]) for field in dataclasses.fields(cls)}
    return {}


def _key(name: str, alias: object) -> str:
    return alias if isinstance(alias, str) else name


def item(annotation: Any, key: str | int) -> Any:
    """The type of `value[key]`, or None if that lookup is not valid."""
    annotation = bare(annotation)
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if annotation is Json or (annotation is Any and isinstance(key, str)):
        return annotation
    if isinstance(key, str):
        if is_typeddict(annotation):
            return get_type_hints(annotation).get(key)
        return (arguments[1] if arguments else Json) if origin in (dict, Mapping) else None
    if origin is tuple and arguments and ... not in arguments:
        return arguments[key] if -len(arguments) <= key < len(arguments) else None
    return (arguments[0] if arguments else Json) if origin in (list, tuple, Sequence) else None


def runs_code(annotation: Any) -> bool:
    """Whether constructing the value runs Python that its schema does not describe, such as a validator."""
    if any(hasattr(cls, "__post_init__") for cls in _classes(annotation, set())):
        return True
    adapter = _adapter(annotation)
    return adapter is not None and _holds_code(adapter.core_schema)


def schema_with_defaults(value_type: ValueType) -> dict[str, Any] | bool:
    """The type's schema, including the defaults from factories, which pydantic leaves out."""
    adapter = _adapter(value_type.annotation)
    return closed(adapter.json_schema(schema_generator=_WithFactories)) if adapter else value_type.schema


class _WithFactories(GenerateJsonSchema):
    def default_schema(self, schema: Any) -> dict[str, Any]:
        if "default_factory" in schema and not schema.get("default_factory_takes_data"):
            schema = {**schema, "default": schema["default_factory"]()}
        return super().default_schema(schema)


def _adapter(annotation: Any) -> pydantic.TypeAdapter[Any] | None:
    try:
        return pydantic.TypeAdapter(annotation)
    except pydantic.PydanticUserError:  # The type is one that msgspec reads.
        return None


def _classes(annotation: Any, seen: set[type]) -> Iterator[type]:
    if isinstance(annotation, type) and annotation not in seen:
        seen.add(annotation)
        yield annotation
        for _, inner in attributes(annotation).values():
            yield from _classes(inner, seen)
    for inner in get_args(annotation):
        yield from _classes(inner, seen)


def _holds_code(node: object) -> bool:
    if isinstance(node, list | tuple):
        return any(map(_holds_code, node))
    if not isinstance(node, dict):
        return False
    settings = (
        str(key).removeprefix("str_") for key, value in node.items() if value and not isinstance(value, dict)
    )
    return (
        str(node.get("type")).startswith("function-")
        or any(key in _CODE_IN_PYDANTIC for key in settings)
        or any(_holds_code(value) for key, value in node.items() if key != "metadata")
    )
