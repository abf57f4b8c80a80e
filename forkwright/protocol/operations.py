"""The operations that a program sends to an engine.

A session starts with state 0. Each state executes its operations in order, and states run concurrently. The
sender numbers new states and requests; every `Request` gets one `Done` or `Failed` event.
"""

from collections.abc import Iterable
from itertools import groupby
from typing import Any, Literal

import msgspec

from forkwright.protocol.images import Image
from forkwright.protocol.sampling import Sampling
from forkwright.protocol.tools import ReplyOptions, ToolCall, ToolSpec
from forkwright.protocol.transcript import ModelIdentity, Role, Text, Transcript, Turn

MAX_FORK_WIDTH = 4096
MAX_OPEN_STATES = 16384
MAX_OPTIONS = 4096
MAX_EMBEDDED_TEXTS = 2048


Content = str | tuple[str | Image, ...]
"""A message's. It is a string unless it has an image."""


def content_of(parts: Iterable[str | Image], separator: str = "\n") -> Content:
    """Adjacent texts are joined by `separator`."""
    joined: list[str | Image] = []
    for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
        joined += [separator.join(map(str, run))] if is_text else run  # noqa: B031
    return tuple(joined) if any(isinstance(part, Image) for part in joined) else "".join(map(str, joined))


def parts_of(content: Content) -> tuple[str | Image, ...]:
    return (content,) if isinstance(content, str) else content


class _Message(msgspec.Struct, frozen=True, omit_defaults=True, tag=str.lower, forbid_unknown_fields=True):
    pass


class JsonSchema(_Message, frozen=True):
    schema: dict[str, Any] | bool
    declared_only: bool = False
    """Whether an object with `properties` forbids other keys, unless its schema explicitly allows them."""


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
    """Tokenize control tokens' text as control tokens. Only for prompts that a client has templated."""


class AppendTokens(_OnState, frozen=True):
    token_ids: tuple[int, ...]


class AppendImage(_OnState, frozen=True):
    image: Image


class BeginTurn(_OnState, frozen=True):
    """Open a turn, ending the one that is open."""

    role: Role


class EndTurn(_OnState, frozen=True):
    pass


class AddMessage(_OnState, frozen=True):
    """Add a complete turn, which may carry tool calls, a tool call's id or reasoning."""

    role: Role
    content: Content = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    reasoning: str | None = None
    name: str | None = None

    def turn(self) -> Turn:
        pieces = tuple(part if isinstance(part, Image) else Text(part) for part in parts_of(self.content))
        return Turn(self.role, pieces, self.tool_calls, self.tool_call_id, self.reasoning, name=self.name)


class Restore(_OnState, frozen=True):
    """Replace the context with a transcript, whose token ids are kept."""

    transcript: Transcript
    model: ModelIdentity | None = None
    """The model that it was saved with. Any other refuses it."""


class DeclareTools(_OnState, frozen=True):
    """Declare tools. Templates list them in the system turn, so a late declaration re-renders the context."""

    tools: tuple[ToolSpec, ...]


class ConfigureTemplate(_OnState, frozen=True):
    """Set the options of the chat template. They apply to the whole context, earlier turns too."""

    arguments: dict[str, Any] = {}
    """JSON values, passed as they are. They override the two options below."""
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
    """OpenAI's name for an effort. The template gets the nearest that it accepts, if any."""


class Generate(_Numbered, frozen=True):
    sampling: Sampling = Sampling()
    constraint: Constraint | None = None
    on_budget: Literal["error", "close", "cut"] = "error"
    """What happens to a constrained value that would exceed `max_tokens`."""
    reply: ReplyOptions | None = None
    """Generate a whole assistant turn. The constraint then applies to its answer."""
    continues: bool = False
    """Whether the open turn's text may be the start of the constrained value, which is then continued."""
    source: str | None = None
    """The text that quotes come from, if it is not the last user turn."""


class Select(_Numbered, frozen=True):
    options: tuple[str, ...]
    terminator: str | None = None
    descriptions: tuple[str, ...] = ()
    """One for each option, or none. The model reads them for this call only."""


class Embed(_Numbered, frozen=True):
    """Ask for the embedding model's vectors. The state's context plays no part."""

    texts: tuple[str, ...]
    truncate: bool = False


class Describe(_Numbered, frozen=True):
    """Ask for the context so far."""

    with_tokens: bool = False


class Save(_Numbered, frozen=True):
    """Ask for the context in the form that `Restore` takes."""


class Check(_Numbered, frozen=True):
    """Ask whether a text satisfies a constraint. The state's context plays no part."""

    constraint: Constraint
    text: str


class Fork(_OnState, frozen=True):
    branches: tuple[int, ...]


class Offer(_Numbered, frozen=True):
    """Make the context at this point available to the `Adopt` that names this request's id."""


class Adopt(_OnState, frozen=True):
    """Wait for an `Offer`, which may be sent later, and continue from its context."""

    offer: int


class Resume(_OnState, frozen=True):
    """Acknowledge a failure. Until then the state fails its requests, since their context lacks a value."""

    cause: int


class Close(_OnState, frozen=True):
    """Cancel the state's queued and running work. Unlike other operations, it takes effect immediately."""


Request = Generate | Select | Embed | Describe | Save | Check | Offer
Edit = (
    Append
    | AppendTokens
    | AppendImage
    | BeginTurn
    | EndTurn
    | AddMessage
    | Restore
    | DeclareTools
    | ConfigureTemplate
)
Operation = Request | Edit | Fork | Adopt | Resume | Close


def appends(state: int, content: Content) -> list[Edit]:
    """The edits that add content to the open turn."""
    parts = parts_of(content)
    return [AppendImage(state, part) if isinstance(part, Image) else Append(state, part) for part in parts]


class SessionOptions(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    defaults: Sampling = Sampling()
    index: int = 0
    """The program's index in a `map`. With the seed and the fork path, it keys the random numbers."""
    stream: bool = False
    """Whether `Started` and `Delta` events are wanted."""
    trace: bool = False
    """Whether `Traced` events are wanted."""
    adapter: str | None = None
    cache_salt: str | None = None
    priority: int = 0
    """Lower goes first."""
