"""What an engine tells a program."""

from typing import Any, Literal

import msgspec

from forkwright.protocol.errors import Failure
from forkwright.protocol.tools import CallDelta, ToolCall

Alternatives = list[tuple[int, float]]
"""The most probable tokens at one position, with their log-probabilities, best first."""


class Usage(msgspec.Struct, frozen=True):
    """Token counts, summed over model calls."""

    prompt_tokens: int = 0
    """The length of each call's context: what an engine that shares nothing would read."""
    cached_tokens: int = 0
    """Prompt tokens whose KV was there already."""
    generated_tokens: int = 0
    """Output tokens, whether sampled or forced."""
    forced_tokens: int = 0
    """Output tokens that a grammar dictated."""
    computed_tokens: int = 0
    """Positions that really went through the model."""

    def __add__(self, other: "Usage") -> "Usage":
        pairs = zip(msgspec.structs.astuple(self), msgspec.structs.astuple(other), strict=True)
        return Usage(*map(sum, pairs))


class ToolRun(msgspec.Struct, frozen=True):
    """One call of a tool by an agent. Until it has run, it has only a name and arguments."""

    id: str
    name: str
    arguments: dict[str, Any]
    result: str = ""
    error: str | None = None
    """What the model was told instead, if the call failed, timed out or was not approved."""
    seconds: float = 0.0


class AgentStep(msgspec.Struct, frozen=True):
    """One turn of an agent. The last is its answer, and has no calls."""

    text: str
    reasoning: str
    calls: list[ToolRun]


class Beam(msgspec.Struct, frozen=True):
    text: str
    token_ids: list[int]
    score: float
    """The sum of its log-probabilities, over its length to the power of `length_penalty`."""


class Details(msgspec.Struct, frozen=True, omit_defaults=True, tag="details"):
    """How a value came about. Log-probabilities are the model's own, before masks and temperature."""

    text: str
    finish_reason: Literal["stop", "length", "tool_calls"]
    token_ids: list[int] = []
    logprobs: list[float] = []
    top_logprobs: list[Alternatives] = []
    prompt_token_ids: list[int] = []
    """Given with `prompt_logprobs`."""
    prompt_logprobs: list[float | None] = []
    """One for each prompt token; nothing predicts the first, so it has `None`."""
    prompt_top_logprobs: list[Alternatives] = []
    probabilities: dict[str, float] = {}
    """For `select`: by option, summing to 1."""
    total_probability: float | None = None
    """For `select`: how much of the model's probability the options hold between them."""
    steered: bool = False
    """Whether `on_budget="close"` had to bring the value to an end."""
    beams: list[Beam] = []
    """For beam search: best first."""
    reasoning: str = ""
    tool_calls: list[ToolCall] = []
    steps: list[AgentStep] = []
    """For `agent`."""
    usage: Usage = Usage()


class Context(msgspec.Struct, frozen=True, tag="context"):
    text: str
    messages: list[dict[str, Any]]
    token_ids: list[int] = []


class _Event(msgspec.Struct, frozen=True, omit_defaults=True, tag=str.lower):
    pass


class Started(_Event, frozen=True):
    """The request is valid, its grammar is compiled and it is in the queue."""

    id: int
    prompt_tokens: int


class Delta(_Event, frozen=True):
    """Output that can no longer change. A request's deltas add up to its `Details`."""

    id: int
    text: str
    token_ids: list[int] = []
    logprobs: list[float] = []
    top_logprobs: list[Alternatives] = []
    reasoning: str = ""
    tool_calls: list[CallDelta] = []


class Span(msgspec.Struct, frozen=True, array_like=True):
    origin: Literal["cached", "computed", "sampled", "forced", "selected"]
    text: str
    tokens: int


class Traced(_Event, frozen=True):
    """Where a call's tokens came from and where its time went. It comes just before the call's end."""

    id: int
    spans: list[Span]
    queued_seconds: float
    reading_seconds: float
    writing_seconds: float


class Done(_Event, frozen=True):
    id: int
    outcome: Details | Context | None = None
    writing_seconds: float = 0.0
    """Of a model call: from its first token to its last, for those who did not stream it."""


class Failed(_Event, frozen=True):
    id: int
    failure: Failure
    cause: int
    """The request that failed first, which is an earlier one if this was refused in its wake."""


class Ended(_Event, frozen=True):
    """The session's last event: its pages are released. Requests still open get no other answer."""

    usage: Usage
    failure: Failure | None = None


Event = Started | Delta | Traced | Done | Failed | Ended


class Stats(msgspec.Struct, frozen=True):
    pages_total: int
    pages_in_use: int
    """Held by live programs."""
    pages_cached: int
    """Held by nobody, and kept until their room is needed."""
    page_copies: int
    preemptions: int
    steps: int
    running: int
    waiting: int
