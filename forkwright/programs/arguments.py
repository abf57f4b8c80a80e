"""A program as JSON sees it: arguments in, a result out, and the schemas of both."""

import inspect
import json
import typing
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from inspect import Parameter
from types import SimpleNamespace
from typing import Any, Generic, TypeVar

import msgspec
import pydantic
import pydantic_core

from forkwright.programs.program import Call, Program
from forkwright.programs.shapes import Shape, shape_of
from forkwright.protocol.errors import Error, GrammarError, InputError

T = TypeVar("T")


class Interface(Generic[T]):
    """Raises `InputError` for a program that needs an argument which JSON cannot give."""

    def __init__(self, program: Program[..., T], fixed: Mapping[str, Any] | None = None) -> None:
        """`fixed` arguments are given in Python, once and for all, and are no part of the interface."""
        self.program = program
        self._fixed = dict(fixed or {})
        self.description = inspect.getdoc(program._body) or ""
        self._parameters = {parameter.name: parameter for parameter in parameters_of(program)}
        self.shapes: dict[str, Shape] = {}
        for name, parameter in self._parameters.items():
            if name in self._fixed:
                continue
            try:
                self.shapes[name] = shape_of(annotation_of(program, parameter.annotation))
            except GrammarError as error:
                if parameter.default is Parameter.empty:
                    raise InputError(f"{program.__name__} cannot take {name!r} as JSON: {error}") from None

    def bind(self, arguments: object) -> Call[T]:
        """Check JSON data against the signature, and convert it to the annotated types."""
        check_names(self.program.__name__, arguments, self.arguments_schema)
        assert isinstance(arguments, Mapping)
        return self.call({name: self._converted(name, value) for name, value in arguments.items()})

    def call(self, given: Mapping[str, Any]) -> Call[T]:
        values = {**self._fixed, **given}
        positional = [
            values.pop(name, parameter.default)
            for name, parameter in self._parameters.items()
            if parameter.kind is Parameter.POSITIONAL_ONLY
        ]
        return self.program(*positional, **values)

    @cached_property
    def arguments_schema(self) -> dict[str, Any]:
        definitions: dict[str, Any] = {}
        properties = {name: hoisted(shape.schema, definitions) for name, shape in self.shapes.items()}
        required = [name for name in properties if self._parameters[name].default is Parameter.empty]
        for name in properties.keys() - required:
            with suppress(Error):
                properties[name]["default"] = to_data(self._parameters[name].default)
        schema = {"type": "object", "properties": properties, "required": required}
        return schema | {"additionalProperties": False} | ({"$defs": definitions} if definitions else {})

    @cached_property
    def result_schema(self) -> dict[str, Any]:
        """Empty, which allows anything, where the annotation is missing or has no schema."""
        annotation = annotation_of(self.program, self.program._signature.return_annotation)
        with suppress(pydantic.PydanticUserError):
            return pydantic.TypeAdapter(annotation).json_schema(mode="serialization")
        with suppress(GrammarError):
            return typing.cast(dict[str, Any], shape_of(annotation).schema)
        return {}

    def _converted(self, name: str, value: object) -> Any:
        try:
            return self.shapes[name].validate(json.dumps(value, allow_nan=False))
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            place, problem = ".".join(map(str, (name, *first["loc"]))), first["msg"]
        except (ValueError, TypeError, RecursionError, msgspec.ValidationError) as error:
            place, problem = name, str(error)
        raise InputError(f"Bad argument {place!r:.80} for {self.program.__name__}: {problem}")


def parameters_of(program: Program[..., Any]) -> list[Parameter]:
    """Those that can be given by name, or by place alone: not the state, `*args` or `**kwargs`."""
    variadic = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    _, *parameters = program._signature.parameters.values()
    return [parameter for parameter in parameters if parameter.kind not in variadic]


def annotation_of(program: Program[..., Any], annotation: Any) -> Any:
    """Resolved one at a time, so that a name imported only for type checkers spoils no other."""
    if annotation is Parameter.empty:
        return Any
    body = inspect.unwrap(program._body)
    holder = SimpleNamespace(__annotations__={"it": annotation})
    try:
        return typing.get_type_hints(holder, getattr(body, "__globals__", {}), include_extras=True)["it"]
    except (NameError, AttributeError, TypeError):
        return Any


def check_names(program: str, arguments: object, schema: Mapping[str, Any]) -> None:
    if not isinstance(arguments, Mapping):
        raise InputError(f"The arguments of {program} must be an object, not {arguments!r:.60}")
    if unknown := [name for name in arguments if name not in schema["properties"]]:
        known = ", ".join(schema["properties"]) or "none"
        raise InputError(f"{program} has no argument {unknown[0]!r:.60}; it takes {known}")
    if missing := [name for name in schema["required"] if name not in arguments]:
        raise InputError(f"{program} needs the argument {missing[0]!r}")


def hoisted(schema: Any, definitions: dict[str, Any], home: str = "#/$defs/") -> Any:
    """The schema without its `$defs`, which join `definitions`: under other names, if theirs are taken."""
    own, suffix = schema.get("$defs", {}), 1

    def renamed(name: str) -> str:
        return name if suffix == 1 else f"{name}{suffix}"

    while True:
        moved = _with_references(schema, lambda name: home + renamed(name))
        added = {renamed(name): moved["$defs"][name] for name in own}
        if all(definitions.get(name, definition) == definition for name, definition in added.items()):
            definitions |= added
            return {key: value for key, value in moved.items() if key != "$defs"}
        suffix += 1


def _with_references(node: Any, target: Callable[[str], str]) -> Any:
    """Any string that points into `$defs` is moved, since a discriminator's do not stand under `$ref`."""
    if isinstance(node, dict):
        return {key: _with_references(value, target) for key, value in node.items()}
    if isinstance(node, list):
        return [_with_references(item, target) for item in node]
    is_reference = isinstance(node, str) and node.startswith("#/$defs/")
    return target(node.removeprefix("#/$defs/")) if is_reference else node


def to_data(value: object) -> Any:
    """Plain JSON data for any result: models, dataclasses, structs, enums and containers of them."""
    try:
        # By way of text, where pydantic writes null for the numbers that JSON lacks.
        return json.loads(pydantic_core.to_json(value, inf_nan_mode="null", fallback=_plain))
    except ValueError as error:
        raise Error(f"The program's result is not JSON: {error}") from None


def _plain(value: object) -> Any:
    if isinstance(value, Error):  # From `join(return_errors=True)`.
        return {"error": {"type": type(value).__name__, "message": str(value)}}
    if isinstance(value, msgspec.Struct):
        return msgspec.to_builtins(value, enc_hook=to_data)
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it holds {value!r:.60}")
