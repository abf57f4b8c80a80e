"""Every error that the package raises on purpose, and its form on the wire."""

from typing import Any

import msgspec


class Error(Exception):
    """The base of every error that Forkwright raises on purpose."""


class InputError(Error, ValueError):
    """An argument, a prompt or a file is not acceptable."""


class ContextLengthError(InputError):
    """The work can never fit in the model's context or in the KV pool."""


class UnknownVariableError(Error, KeyError):
    """A program read a name that nothing was generated under."""

    __str__ = Exception.__str__


class ModelError(Error):
    """A model cannot be found, read or run."""


class GrammarError(InputError):
    """A constraint cannot be enforced. For a schema, `keyword` and `pointer` say where."""

    def __init__(self, message: str, keyword: str | None = None, pointer: str | None = None) -> None:
        super().__init__(message)
        self.keyword = keyword
        self.pointer = pointer


class ConstraintError(Error):
    """Generation did not reach a value that satisfies its constraint. `text` is what it wrote."""

    def __init__(self, message: str, text: str = "") -> None:
        super().__init__(message)
        self.text = text


class CompileError(Error):
    """A program does something that only Python can, so it has no compiled form."""


class ToolError(Error):
    """A server of tools cannot be reached, or reports that a call failed."""


class CancelledError(Error):
    """The branch, the program or the runtime was closed before the work was done."""


class DeadlineError(Error, TimeoutError):
    """A program ran past its `timeout`."""


class EngineError(Error):
    """The engine failed for a reason that is not the request's fault."""


class AuthenticationError(Error):
    """A server needs an API key, and got none or a wrong one."""


class NotFoundError(InputError):
    """A server has no model, program or state of that name."""


class TooLargeError(InputError):
    """A request's body is past the server's limit."""


class OverloadError(Error):
    """A server has no room for more work just now."""


class UnreachableError(Error, ConnectionError):
    """A server cannot be reached, has stopped answering, or has dropped the client's states."""


class Failure(msgspec.Struct, frozen=True):
    """An error as data, so that it is raised alike in process and across HTTP."""

    kind: str
    message: str
    attributes: dict[str, Any] = {}

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        if isinstance(error, Error):
            return cls(type(error).__name__, str(error), dict(vars(error)))
        return cls(EngineError.__name__, f"{type(error).__name__}: {error}")

    def error(self) -> Error:
        error = _error_classes(Error).get(self.kind, Error)(self.message)
        vars(error).update(self.attributes)
        return error


def _error_classes(base: type[Error]) -> dict[str, type[Error]]:
    classes = {base.__name__: base}
    for subclass in base.__subclasses__():
        classes |= _error_classes(subclass)
    return classes
