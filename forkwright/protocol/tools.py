"""Tool definitions, tool calls, and the options of an assistant turn."""

from typing import Annotated, Any, Literal

import msgspec

MAX_TOOLS = 256
MAX_CALLS = 16
"""The limit for one turn, so that a model that repeats itself cannot fill the context with calls."""


class ToolSpec(msgspec.Struct, frozen=True):
    name: str
    description: str
    parameters: dict[str, Any]


class ToolCall(msgspec.Struct, frozen=True):
    id: str
    name: str
    arguments: str
    """JSON text. It satisfies the tool's schema unless the finish reason is "length"."""


class CallDelta(msgspec.Struct, frozen=True):
    """The next piece of a tool call's arguments. The first is sent once the tool's name is complete."""

    index: int
    id: str
    name: str
    arguments: str


class ReplyOptions(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Options for a whole assistant turn: optional reasoning, then tool calls or an answer."""

    tool_choice: Literal["auto", "required", "none"] = "auto"
    tool_name: str | None = None
    """Allow only this tool."""
    parallel: bool = True
    reasoning_tokens: Annotated[int, msgspec.Meta(ge=0)] | None = None
    """The reasoning limit; zero turns it off. By default the template decides, up to half of `max_tokens`."""
