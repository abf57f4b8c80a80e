"""`@program`, and the calls that it makes."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import update_wrapper
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar, cast, overload

from forkwright.programs.session.threads import in_thread, run_coroutine
from forkwright.protocol.errors import InputError

if TYPE_CHECKING:
    from forkwright.programs.state import State

P = ParamSpec("P")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True)
class Call(Generic[T_co]):
    """A program with its arguments bound. Nothing runs until a runtime or `State.call` is given it."""

    _body: Callable[..., Any]
    _args: tuple[Any, ...]
    _kwargs: dict[str, Any]

    @property
    def _is_async(self) -> bool:
        return inspect.iscoroutinefunction(self._body)

    def _run(self, state: "State") -> T_co:
        outcome = self._body(state, *self._args, **self._kwargs)
        return cast(T_co, run_coroutine(outcome) if inspect.iscoroutine(outcome) else outcome)

    async def _arun(self, state: "State") -> T_co:
        if self._is_async:
            return cast(T_co, await self._body(state, *self._args, **self._kwargs))
        return await in_thread(lambda: self._run(state))


class Program(Generic[P, T]):
    """A function whose first parameter is a `State`. Calling it binds the others."""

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
        """The program as JSON data, for `POST /v1/programs`. Arguments given here become part of it.

        The body runs twice, with stand-ins for the other arguments and for what the model generates.
        These may go through plain f-string fields, `+`, `str.join` and field access. Any other use
        raises `CompileError`.
        """
        from forkwright.programs.compiled.compiler import compile_program

        return compile_program(self, fixed)


@overload
def program(body: Callable[Concatenate["State", P], Awaitable[T]]) -> Program[P, T]: ...
@overload
def program(body: Callable[Concatenate["State", P], T]) -> Program[P, T]: ...
def program(body: Callable[..., Any]) -> Program[Any, Any]:
    """Make a program of a `def` or an `async def`."""
    return Program(body)


def checked(call: Call[T]) -> Call[T]:
    """Catch the usual slip, of passing the program itself."""
    given: object = call
    if isinstance(given, Program):
        raise InputError(f"Call the program to bind its arguments: {given.__name__}(...)")
    if not isinstance(given, Call):
        raise InputError(f"Expected a call of an @fw.program, not {given!r:.60}")
    return call
