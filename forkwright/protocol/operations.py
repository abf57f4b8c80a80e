"""What a program asks of an engine.

A session starts with state 0. Each state performs its own operations in order, and states run side by
side. The sender numbers new states and requests; every `Request` gets one `Done` or `Failed` event.
"""

from typing import Any, Literal

import msgspec

from forkwright.protocol.sampling import Sampling
from forkwright.protocol.tools import ReplyOptions, ToolCall, ToolSpec

MAX_FORK_WIDTH = 4096
MAX_OPEN_STATES = 16384
MAX_OPTIONS = 4096

Role = Literal["system", "user", "assistant", "tool"]


class _Message(msgspec.Struct, frozen=True, omit_defaults=True, tag=str.lower, forbid_unknown_fields=True):
    pass


class JsonSchema(_Message, frozen=True):
    schema: dict[str, Any] | bool
    declared_only: bool = False
    """Whether an object that declares properties, and says nothing of others, gets no others."""


class Regex(_Message, frozen=True):
    pattern: str


class Ebnf(_Message, frozen=True):
    text: str


class Choice(_Message, frozen=True):
    options: tuple[str, ...]


Constraint = JsonSchema | Regex | Ebnf | Choice


class _OnState(_Message, frozen=True):
    state: int


class _Numbered(_OnState, frozen=True):
    id: int


class Append(_OnState, frozen=True):
    text: str
    raw: bool = False
    """Read control tokens' text as control tokens. Only for prompts that a client has templated itself."""


class AppendTokens(_OnState, frozen=True):
    token_ids: tuple[int, ...]


class BeginTurn(_OnState, frozen=True):
    """Open a turn, ending the one that is open."""

    role: Role


class EndTurn(_OnState, frozen=True):
    pass


class AddMessage(_OnState, frozen=True):
    """A whole turn, with what only whole turns have."""

    role: Role
    content: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    reasoning: str | None = None


class DeclareTools(_OnState, frozen=True):
    """Templates put tools in the system turn, so declaring them late renders the context again."""

    tools: tuple[ToolSpec, ...]


class Generate(_Numbered, frozen=True):
    sampling: Sampling = Sampling()
    constraint: Constraint | None = None
    on_budget: Literal["error", "close", "cut"] = "error"
    """What becomes of a constrained value that outgrows `max_tokens`."""
    reply: ReplyOptions | None = None
    """Write a whole assistant turn. The constraint is then that of its answer."""


class Select(_Numbered, frozen=True):
    options: tuple[str, ...]
    terminator: str | None = None


class Describe(_Numbered, frozen=True):
    """Ask for the context so far."""

    with_tokens: bool = False


class Fork(_OnState, frozen=True):
    branches: tuple[int, ...]


class Offer(_Numbered, frozen=True):
    """Hand the context at this point to the state that adopts this request."""


class Adopt(_OnState, frozen=True):
    """Wait for an `Offer`, which may be sent later, and continue from its context."""

    offer: int


class Resume(_OnState, frozen=True):
    """After a failure a state refuses requests, whose context would lack a value, until told to go on."""

    cause: int


class Close(_OnState, frozen=True):
    """Unlike the others this does not wait its turn: it cancels what the state has yet to do."""


Request = Generate | Select | Describe | Offer
Edit = Append | AppendTokens | BeginTurn | EndTurn | AddMessage | DeclareTools
Operation = Request | Edit | Fork | Adopt | Resume | Close


class SessionOptions(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    defaults: Sampling = Sampling()
    index: int = 0
    """The program's place in a `map`. With the seed and the fork path, it keys the random numbers."""
    stream: bool = False
    """Whether `Started` and `Delta` events are wanted."""
    trace: bool = False
    """Whether `Traced` events are wanted."""
    adapter: str | None = None
    cache_salt: str | None = None
    priority: int = 0
    """Lower goes first."""
