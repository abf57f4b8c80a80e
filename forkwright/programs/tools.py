"""The `@tool` decorator, which gives a function the schema that a model needs to call it."""

import inspect
from collections.abc import Callable, Iterable
from functools import partial, update_wrapper
from types import MethodType
from typing import Any, Generic, ParamSpec, TypeVar, overload

import docstring_parser

from forkwright.programs.schemas.parameters import Parameters
from forkwright.protocol.errors import InputError
from forkwright.protocol.tools import ToolSpec

P = ParamSpec("P")
T = TypeVar("T")

Binder = Callable[[dict[str, Any]], tuple[list[Any], dict[str, Any]]]


class Tool(Generic[P, T]):
    """A function that an `agent` can call, made by `@tool` or `mcp_tools`.

    Calling the tool from Python calls the function.
    """

    def __init__(self, function: Callable[P, T], spec: ToolSpec, bind: Binder) -> None:
        update_wrapper(self, function, updated=())
        self._function = function
        self._spec = spec
        self._bind = bind
        self._is_method = False

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> "Tool[..., T]":
        """Bind a method to its instance, so that `self` is not in the schema that the model sees."""
        if instance is None or not self._is_method:
            return self
        return tool(MethodType(self._function, instance), name=self.name, description=self.description)

    def __set_name__(self, owner: type, name: str) -> None:
        self._is_method |= getattr(self._function, "__qualname__", "") == f"{owner.__qualname__}.{name}"

    def __repr__(self) -> str:
        return f"Tool({self.name!r})"

    @property
    def name(self) -> str:
        """The name by which the model calls the tool."""
        return self._spec.name

    @property
    def description(self) -> str:
        """The description that the model reads."""
        return self._spec.description

    @property
    def parameters(self) -> dict[str, Any]:
        """The JSON Schema of the tool's arguments."""
        return self._spec.parameters

    def _with(self, arguments: dict[str, Any]) -> Callable[[], T]:
        """Validate JSON arguments, and return the function with them bound."""
        positional, named = self._bind(arguments)
        return partial(self._function, *positional, **named)


@overload
def tool(
    function: Callable[P, T], /, *, name: str | None = ..., description: str | None = ...
) -> Tool[P, T]: ...
@overload
def tool(
    *, name: str | None = ..., description: str | None = ...
) -> Callable[[Callable[P, T]], Tool[P, T]]: ...
def tool(function: Any = None, /, *, name: str | None = None, description: str | None = None) -> Any:
    """Decorator that makes a `Tool` of a `def`, an `async def` or a method.

    The arguments' schema comes from the annotations and defaults. Descriptions come from the docstring, in
    Google, NumPy or Sphinx style.

    Args:
        function: The function. Leave it out to write `@tool(name=...)`.
        name: Replaces the function's name.
        description: Replaces the docstring's description.

    Raises:
        InputError: The name is not valid, or a required parameter's type has no JSON Schema.
    """
    if function is None:
        return partial(tool, name=name, description=description)
    name = name or getattr(function, "__name__", "")
    if not callable(function) or not name.replace("-", "_").isidentifier():
        raise InputError(
            f"A tool is a function with a name, which {function!r:.60} is not: use fw.tool(name=)"
        )
    docstring = docstring_parser.parse(inspect.getdoc(function) or "")
    parameters = Parameters(name, function, inspect.signature(function).parameters.values())
    for documented in docstring.params:
        if documented.description and documented.arg_name in parameters.schema["properties"]:
            parameters.schema["properties"][documented.arg_name].setdefault(
                "description", documented.description
            )
    spec = ToolSpec(name, description or (docstring.description or "").strip(), parameters.schema)
    return Tool(function, spec, parameters.bind)


def by_name(tools: Iterable[Callable[..., Any]]) -> dict[str, Tool[..., Any]]:
    """Index tools by name, making a `Tool` of each plain function."""
    if callable(tools) or isinstance(tools, str):
        raise InputError(f"tools must be a list, not {tools!r:.60}")
    named: dict[str, Tool[..., Any]] = {}
    for one in (given if isinstance(given, Tool) else tool(given) for given in tools):
        if named.setdefault(one.name, one) is not one:
            raise InputError(f"Two tools are named {one.name!r}")
    return named
