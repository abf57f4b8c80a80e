"""Groups of flags that are declared once for several commands, `Runtime`'s options among them."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from forkwright.runtime.options import OPTIONS, Option, RuntimeOptions

Command = Callable[..., Any]


def with_flags(name: str, group: Command, **defaults: Any) -> Callable[[Command], Command]:
    """Put the parameters of `group` in place of the command's parameter `name`, which gets its result."""
    flags = [
        flag.replace(kind=flag.KEYWORD_ONLY, default=defaults.get(flag.name, flag.default))
        for flag in inspect.signature(group).parameters.values()
    ]

    def decorate(command: Command) -> Command:
        @wraps(command)
        def gather(**arguments: Any) -> Any:
            gathered = group(**{flag.name: arguments.pop(flag.name) for flag in flags})
            return command(**arguments, **{name: gathered})

        own = [each for each in inspect.signature(command).parameters.values() if each.name != name]
        return _declare(gather, [*own, *flags])

    return decorate


def _declare(function: Command, parameters: list[inspect.Parameter]) -> Command:
    vars(function)["__signature__"] = inspect.Signature(parameters)
    function.__annotations__ = {each.name: each.annotation for each in parameters}
    return function


def _runtime(**options: Any) -> dict[str, Any]:
    if (ranks := RuntimeOptions(**options).ranks) > 1:
        from forkwright.runtime.parallel.launch import divert_followers

        # Before the command takes a port or writes a file, which only rank 0 may do.
        divert_followers(ranks)
    return options


def _runtime_flags() -> list[inspect.Parameter]:
    # Only `serve` has a use for adapters, and it takes them as NAME=PATH.
    return [_flag(name, option) for name, option in OPTIONS.items() if name != "adapters"]


def _flag(name: str, option: Option) -> inspect.Parameter:
    kind = str if Path in get_args(option.type) else option.type  # typer cannot read `str | Path`.
    annotation = Annotated[kind, typer.Option(help=option.help, rich_help_panel="Runtime")]  # type: ignore[valid-type]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=option.default, annotation=annotation
    )


with_runtime_flags = with_flags("runtime", _declare(_runtime, _runtime_flags()))
