"""The JSON Schema of a function's parameters, and binding JSON arguments to them."""

import inspect
import json
import typing
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from inspect import Parameter
from types import SimpleNamespace
from typing import Annotated, Any

import pydantic
from pydantic.fields import FieldInfo

from forkwright.programs.isolation import isolated
from forkwright.programs.schemas.data import check_names, hoist_definitions, to_data
from forkwright.programs.schemas.value_types import ValueType, value_type_of
from forkwright.protocol.errors import Error, GrammarError, InputError

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class Parameters:
    """A function's parameters. Raises `InputError` if a required one has no JSON Schema."""

    def __init__(self, name: str, function: Callable[..., Any], parameters: Iterable[Parameter]) -> None:
        self._name = name
        self._parameters = {one.name: one for one in parameters if one.kind not in _VARIADIC}
        self.value_types: dict[str, ValueType] = {}
        for key, parameter in self._parameters.items():
            annotation = resolved(parameter.annotation, function)
            if isinstance(parameter.default, FieldInfo):
                annotation = Annotated[annotation, parameter.default]
            try:
                self.value_types[key] = value_type_of(annotation)
            except GrammarError as error:
                if _default(parameter) is Parameter.empty:
                    raise InputError(f"{name} cannot take {key!r} as JSON: {error}") from None

    @cached_property
    def schema(self) -> dict[str, Any]:
        definitions: dict[str, Any] = {}
        properties = {
            name: hoist_definitions(value_type.schema, definitions)
            for name, value_type in self.value_types.items()
        }
        required = [name for name in properties if _default(self._parameters[name]) is Parameter.empty]
        for name in properties.keys() - required:
            with suppress(Error):
                properties[name]["default"] = to_data(_default(self._parameters[name]))
        schema = {"type": "object", "properties": properties, "required": required}
        return schema | {"additionalProperties": False} | ({"$defs": definitions} if definitions else {})

    def bind(self, arguments: object) -> tuple[list[Any], dict[str, Any]]:
        """Check JSON data, and convert it to positional and named arguments of the annotated types."""
        check_names(self._name, arguments, self.schema)
        assert isinstance(arguments, Mapping)
        values = {
            name: self._converted(name, arguments[name]) if name in arguments else _default(parameter)
            for name, parameter in self._parameters.items()
        }
        positional = [name for name, one in self._parameters.items() if one.kind is Parameter.POSITIONAL_ONLY]
        return [values.pop(name) for name in positional], values

    def _converted(self, name: str, value: object) -> Any:
        try:
            with isolated():
                return self.value_types[name].validate(json.dumps(value, allow_nan=False))
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            place, problem = ".".join(map(str, (name, *first["loc"]))), first["msg"]
        except Exception as error:  # A user's validator may raise anything.
            place, problem = name, str(error)
        raise InputError(f"Bad argument {place!r:.80} for {self._name}: {problem}")


def resolved(annotation: Any, function: Callable[..., Any]) -> Any:
    """Evaluate one annotation, or return `Any` if that fails.

    Resolving them one by one keeps a name that is imported only for type checkers from affecting the others.
    """
    if annotation is Parameter.empty:
        return Any
    names = getattr(inspect.unwrap(function), "__globals__", {})
    holder = SimpleNamespace(__annotations__={"it": annotation})
    try:
        return typing.get_type_hints(holder, names, include_extras=True)["it"]
    except (NameError, AttributeError, TypeError):
        return Any


def _default(parameter: Parameter) -> Any:
    field = parameter.default
    if not isinstance(field, FieldInfo):
        return field
    return Parameter.empty if field.is_required() else field.get_default(call_default_factory=True)
