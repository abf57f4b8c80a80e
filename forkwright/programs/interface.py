"""A program's JSON interface: binding JSON arguments, and the schemas of its arguments and result."""

import inspect
from contextlib import suppress
from functools import cached_property
from typing import Any, Generic, TypeVar, cast

import pydantic

from forkwright.programs.program import Program
from forkwright.programs.schemas.parameters import Parameters, resolved
from forkwright.programs.schemas.value_types import value_type_of
from forkwright.programs.state import Call
from forkwright.protocol.errors import GrammarError

T = TypeVar("T")


class ProgramInterface(Generic[T]):
    """Calls a program with JSON arguments. Raises `InputError` if a required one has no JSON Schema."""

    def __init__(self, program: Program[..., T]) -> None:
        self.program = program
        self.description = inspect.getdoc(program._body) or ""
        _, *parameters = program._signature.parameters.values()
        self._parameters = Parameters(program.__name__, program._body, parameters)

    def bind(self, arguments: object) -> Call[T]:
        """Check JSON data against the signature, and convert it to the annotated types."""
        positional, named = self._parameters.bind(arguments)
        return self.program(*positional, **named)

    @property
    def arguments_schema(self) -> dict[str, Any]:
        return self._parameters.schema

    @cached_property
    def result_schema(self) -> dict[str, Any]:
        """The return annotation's JSON Schema, or `{}` (any value) if it is missing or has none."""
        annotation = resolved(self.program._signature.return_annotation, self.program._body)
        with suppress(pydantic.PydanticUserError):
            return pydantic.TypeAdapter(annotation).json_schema(mode="serialization")
        with suppress(GrammarError):
            return cast(dict[str, Any], value_type_of(annotation).schema)
        return {}
