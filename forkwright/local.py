"""`Runtime`: programs joined to an engine in the same process."""

import atexit
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from forkwright.programs.client import Client
from forkwright.runtime.backend import LocalBackend
from forkwright.runtime.context import EngineContext
from forkwright.runtime.models import Checkpoint
from forkwright.runtime.options import OPTIONS, RuntimeOptions
from forkwright.runtime.parallel.launch import divert_followers

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True)
class _Arguments(RuntimeOptions):
    model: str | Path


def _with_parameters_of(
    declaration: Callable[P, T],
) -> Callable[[Callable[[Any, T], None]], Callable[Concatenate[Any, P], None]]:
    """Give an `__init__` the parameters of a dataclass, for type checkers and for `help` alike."""

    def decorate(initialize: Callable[[Any, T], None]) -> Callable[Concatenate[Any, P], None]:
        def __init__(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> None:
            signature.bind(self, *args, **kwargs)  # Its TypeError does not name the private dataclass.
            initialize(self, declaration(*args, **kwargs))

        receiver = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        signature = inspect.Signature([receiver, *inspect.signature(declaration).parameters.values()])
        vars(__init__)["__signature__"] = signature
        return __init__

    return decorate


class Runtime(Client):
    """Loads a model, from the hub, a folder or a GGUF file, and runs programs on it.

    Close it, or use it in a `with` block, to free the model's memory and threads.
    """

    @_with_parameters_of(_Arguments)
    def __init__(self, arguments: _Arguments) -> None:
        divert_followers(arguments.ranks)
        context = EngineContext(Checkpoint.open(arguments.model), arguments, opens_adapter_folders=True)
        super().__init__(LocalBackend(context))
        # The engine's thread must not be in the middle of a step when the interpreter exits.
        atexit.register(self._backend.close)

    def close(self) -> None:
        """Cancel the programs that are running, and unload the model."""
        atexit.unregister(self._backend.close)
        super().close()


Runtime.__doc__ = f"{inspect.getdoc(Runtime)}\n\nArgs:\n" + "\n".join(
    f"    {name}: {option.help}" for name, option in OPTIONS.items()
)
