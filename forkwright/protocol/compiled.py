"""The stored and wire format of a compiled program. Files of every past version must stay readable.

Each step is one operation that the Python program applied to a `State`. State 0 is the trunk. Other states
are numbered by the steps that create them, and values by the steps that read them.
"""

from typing import Any, Literal

import msgspec

VERSION = 1


def _tag(class_name: str) -> str:
    """Tags are stored in users' files: `AppendStep` is "append", and `TextExpression` is "text"."""
    return class_name.removesuffix("Step").removesuffix("Expression").lower()


class _Node(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class _Expression(_Node, frozen=True, tag_field="is", tag=_tag):
    pass


class Reference(_Expression, frozen=True):
    source: str | int
    """An argument's name, or the number of a value that was read."""
    path: tuple[str | int, ...] = ()
    labels: tuple[tuple[Any, str], ...] = ()
    """`(value, text)` pairs that replace values by text, for enum names, which JSON does not carry."""


class Formatted(_Expression, frozen=True):
    """A value formatted as in an f-string."""

    value: Reference


class Joined(_Expression, frozen=True):
    separator: str
    items: Reference


class TextExpression(_Expression, frozen=True):
    pieces: tuple[str | Reference | Formatted | Joined, ...]


class ArrayExpression(_Expression, frozen=True):
    items: tuple["Expression", ...]


class ObjectExpression(_Expression, frozen=True):
    fields: dict[str, "Expression"]


Expression = None | bool | int | float | str | Reference | TextExpression | ArrayExpression | ObjectExpression


class _Step(_Node, frozen=True, tag_field="op", tag=_tag):
    pass


class _StateStep(_Step, frozen=True):
    state: int


class AppendStep(_StateStep, frozen=True):
    text: str | TextExpression


class BeginStep(_StateStep, frozen=True):
    role: Literal["system", "user", "assistant"]


class EndStep(_StateStep, frozen=True):
    pass


class GenStep(_StateStep, frozen=True):
    name: str | None = None
    sampling: dict[str, Any] = {}
    schema: dict[str, Any] | bool | None = None
    typed: bool = False
    """Whether the schema came from a Python type, so that defaults are filled in and numbers are cast."""
    regex: str | None = None
    grammar: str | None = None
    on_budget: Literal["error", "close"] = "error"
    reasoning_tokens: int | None = None
    source: str | TextExpression | None = None


class SelectStep(_StateStep, frozen=True):
    options: tuple[str | TextExpression, ...]
    name: str | None = None
    terminator: str | None = None
    descriptions: tuple[str, ...] = ()


class ReadStep(_StateStep, frozen=True):
    name: str
    value: int


class ForkStep(_StateStep, frozen=True):
    branches: tuple[int, ...]


class EnterStep(_StateStep, frozen=True):
    """Make a sub-program's state: the same context, with variables of its own."""

    inner: int


class AdoptStep(_StateStep, frozen=True):
    branch: int


class CloseStep(_StateStep, frozen=True):
    pass


class TogetherStep(_Step, frozen=True):
    """Lists of steps that run concurrently. A list cannot use states or values that another creates."""

    lanes: tuple[tuple["Step", ...], ...]


StateStep = (
    AppendStep
    | BeginStep
    | EndStep
    | GenStep
    | SelectStep
    | ReadStep
    | ForkStep
    | EnterStep
    | AdoptStep
    | CloseStep
)
Step = StateStep | TogetherStep


class Compiled(_Node, frozen=True):
    version: int
    name: str
    arguments: dict[str, Any]
    """The JSON Schema of the arguments object."""
    operations: tuple[Step, ...]
    result: Expression
