"""A compiled program, as it is stored and sent. Files of every version must open for ever.

Each step is one thing that the Python program did to a `State`. State 0 is the trunk, and the steps number
the others as they make them, and likewise the values that they read.
"""

from typing import Any, Literal

import msgspec

VERSION = 1


class _Node(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class _Expression(_Node, frozen=True, tag_field="is", tag=str.lower):
    pass


class Reference(_Expression, frozen=True):
    source: str | int
    """An argument's name, or the number of a value that was read."""
    path: tuple[str | int, ...] = ()
    labels: tuple[tuple[Any, str], ...] = ()
    """Values, each with the text that stands for it: an enum's, whose names JSON does not have."""


class Formatted(_Expression, frozen=True):
    """A value as an f-string writes it."""

    value: Reference


class Joined(_Expression, frozen=True):
    separator: str
    items: Reference


class Text(_Expression, frozen=True):
    pieces: tuple[str | Reference | Formatted | Joined, ...]


class Array(_Expression, frozen=True):
    items: tuple["Expression", ...]


class Object(_Expression, frozen=True):
    fields: dict[str, "Expression"]


Expression = None | bool | int | float | str | Reference | Text | Array | Object


class _Step(_Node, frozen=True, tag_field="op", tag=str.lower):
    pass


class _OnState(_Step, frozen=True):
    state: int


class Append(_OnState, frozen=True):
    text: str | Text


class Begin(_OnState, frozen=True):
    role: Literal["system", "user", "assistant"]


class End(_OnState, frozen=True):
    pass


class Gen(_OnState, frozen=True):
    name: str | None = None
    sampling: dict[str, Any] = {}
    schema: dict[str, Any] | bool | None = None
    typed: bool = False
    """The schema is a Python type's, so the value gets its defaults, and floats for its numbers."""
    regex: str | None = None
    grammar: str | None = None
    on_budget: Literal["error", "close"] = "error"
    reasoning_tokens: int | None = None


class Select(_OnState, frozen=True):
    options: tuple[str | Text, ...]
    name: str | None = None
    terminator: str | None = None


class Read(_OnState, frozen=True):
    name: str
    value: int


class Fork(_OnState, frozen=True):
    branches: tuple[int, ...]


class Enter(_OnState, frozen=True):
    """Make a sub-program's state: the same context, with variables of its own."""

    inner: int


class Adopt(_OnState, frozen=True):
    branch: int


class Close(_OnState, frozen=True):
    pass


class Together(_Step, frozen=True):
    """Lists of steps that run at once. What one makes, the others cannot use."""

    lanes: tuple[tuple["Step", ...], ...]


StateStep = Append | Begin | End | Gen | Select | Read | Fork | Enter | Adopt | Close
Step = StateStep | Together


class Compiled(_Node, frozen=True):
    version: int
    name: str
    arguments: dict[str, Any]
    """The JSON Schema of the object that holds them."""
    operations: tuple[Step, ...]
    result: Expression
