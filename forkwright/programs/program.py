"""The `@program` decorator."""

import inspect
from collections.abc import Awaitable, Callable
from functools import update_wrapper
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, overload

from forkwright.programs.compiled.compiler import ProgramSource, compile_program
from forkwright.programs.state import Call, State
from forkwright.protocol.errors import InputError

P = ParamSpec("P")
T = TypeVar("T")


class Program(Generic[P, T]):
    """A function whose first parameter is a `State`, made by `@program`.

    Calling it with the remaining arguments returns a `Call`, and runs nothing.
    """

    __name__: str

    def __init__(self, body: Callable[..., Any]) -> None:
        self._body = body
        self._signature = inspect.signature(body)
        update_wrapper(self, body)
        if not self._signature.parameters:
            raise InputError(f"The program {self.__name__} needs a first parameter, for its state")
        if inspect.isgeneratorfunction(body) or inspect.isasyncgenfunction(body):
            raise InputError(f"The program {self.__name__} must return, not yield: `stream` gives its events")

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Call[T]:
        try:
            self._signature.bind(None, *args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.__name__}(): {error}") from None
        return Call(self._body, args, kwargs)

    def compile(self, /, **fixed: Any) -> dict[str, Any]:
        """Return the program as JSON data, for `POST /v1/programs`.

        The body is traced twice, with placeholders for the arguments and for generated values. A placeholder
        may be used in plain f-string fields, `+`, `str.join` and field access.

        Args:
            **fixed: Arguments whose values become part of the compiled program.

        Raises:
            CompileError: The body uses a placeholder in any other way, or uses tools or agents.
        """
        return compile_program(ProgramSource(self.__name__, self._body, self._signature), fixed)


@overload
def program(body: Callable[Concatenate[State, P], Awaitable[T]]) -> Program[P, T]: ...
@overload
def program(body: Callable[Concatenate[State, P], T]) -> Program[P, T]: ...
def program(body: Callable[..., Any]) -> Program[Any, Any]:
    """Decorator that makes a `Program` of a `def` or an `async def` whose first parameter is a `State`.

    Raises `InputError` for a function that has no parameters or is a generator.
    """
    return Program(body)
