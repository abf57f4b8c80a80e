"""Forkwright's exceptions, and their serialized form."""

from typing import Any

import msgspec


class Error(Exception):
    """The base class of Forkwright's exceptions."""


class InputError(Error, ValueError):
    """An argument, a prompt or a file is invalid. It is also a `ValueError`."""


class ContextLengthError(InputError):
    """A request can never fit in the model's context or in the KV cache. Input is never truncated."""


class UnknownVariableError(Error, KeyError):
    """A program read a variable that does not exist."""

    __str__ = Exception.__str__


class ModelError(Error):
    """A model cannot be found, loaded or run."""


class GrammarError(InputError):
    """A schema, regular expression or grammar is invalid or cannot be enforced."""

    def __init__(self, message: str, keyword: str | None = None, pointer: str | None = None) -> None:
        super().__init__(message)
        self.keyword = keyword
        """The JSON Schema keyword at fault, if there is one."""
        self.pointer = pointer
        """The JSON pointer to the fault in the schema, if there is one."""


class ConstraintError(Error):
    """Generation did not produce a valid value: it ran out of tokens, say, or a validator refused it."""

    _is_context_full = False

    def __init__(self, message: str, text: str = "") -> None:
        super().__init__(message)
        self.text = text
        """The text that was generated."""


class CompileError(Error):
    """`Program.compile` cannot express the program as data, because it needs Python at run time."""


class ToolError(Error):
    """An MCP server cannot be reached, or reports that a tool call failed."""


class CancelledError(Error):
    """The branch, the program or the runtime was closed before the work was done."""


class DeadlineError(Error, TimeoutError):
    """A program ran past its `timeout`. It is also a `TimeoutError`."""


class EngineError(Error):
    """An internal failure that the request did not cause."""


class DeviceLostError(EngineError):
    """A GPU has had a fault after which it runs nothing more in this process."""


class AuthenticationError(Error):
    """The server requires an API key, and the key is missing or wrong."""


class NotFoundError(InputError):
    """A server has no model, program or state of that name."""


class TooLargeError(InputError):
    """A request's body exceeds the server's limit."""


class OverloadError(Error):
    """The server is at capacity. The request can be retried later."""


class UnreachableError(Error, ConnectionError):
    """The server cannot be reached, has stopped responding, or has dropped the client's states.

    It is also a `ConnectionError`.
    """


class Failure(msgspec.Struct, frozen=True):
    """A serializable error, so that the same exception is raised in process and over HTTP."""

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
