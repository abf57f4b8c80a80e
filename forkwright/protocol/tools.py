"""Tools and calls of them, as a model sees them."""

from typing import Annotated, Any, Literal

import msgspec

MAX_TOOLS = 256
MAX_CALLS = 16
"""In one reply. Without a bound, a model that repeats itself would call tools until the context is full."""


class ToolSpec(msgspec.Struct, frozen=True):
    name: str
    description: str
    parameters: dict[str, Any]


class ToolCall(msgspec.Struct, frozen=True):
    id: str
    name: str
    arguments: str
    """JSON text. It satisfies the tool's schema unless the reply ended for `length`."""


class CallDelta(msgspec.Struct, frozen=True):
    """The next piece of a call's arguments. A call's first delta comes once its name is whole."""

    index: int
    id: str
    name: str
    arguments: str


class ReplyOptions(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A whole assistant turn: reasoning if the model does that, then calls of declared tools or an answer."""

    tool_choice: Literal["auto", "required", "none"] = "auto"
    tool_name: str | None = None
    """Allow only this tool."""
    parallel: bool = True
    reasoning_tokens: Annotated[int, msgspec.Meta(ge=0)] | None = None
    """Zero turns reasoning off. By default the template decides, and half the budget bounds it."""
