"""The events that an engine sends to a program, and the data in them."""

from typing import Any, Literal

import msgspec

from forkwright.protocol.errors import Failure
from forkwright.protocol.tools import CallDelta, ToolCall
from forkwright.protocol.transcript import ModelIdentity, Transcript

Alternatives = list[tuple[int, float]]
"""The most probable tokens at one position, with their log-probabilities, best first."""


class Usage(msgspec.Struct, frozen=True):
    """Token counts, summed over model calls."""

    prompt_tokens: int = 0
    """The length of each call's whole context: what an engine without prefix caching would prefill."""
    cached_tokens: int = 0
    """Prompt tokens that were already in the KV cache."""
    generated_tokens: int = 0
    """Output tokens, whether sampled or forced."""
    forced_tokens: int = 0
    """Output tokens that a grammar dictated, so that they were not sampled."""
    computed_tokens: int = 0
    """Tokens that the model computed, including rejected draft tokens."""
    reasoning_tokens: int = 0
    """Output tokens that were reasoning."""

    def __add__(self, other: "Usage") -> "Usage":
        pairs = zip(msgspec.structs.astuple(self), msgspec.structs.astuple(other), strict=True)
        return Usage(*map(sum, pairs))


class ToolRun(msgspec.Struct, frozen=True):
    """One tool call by an agent, with its outcome. `approve` gets it before the outcome is filled in."""

    id: str
    """The identifier that pairs the call with its result in the conversation."""
    name: str
    """The tool's name."""
    arguments: dict[str, Any]
    """The arguments that the model wrote, as JSON data."""
    result: str = ""
    """The tool's return value as the model reads it: a string as it is, and anything else as JSON."""
    error: str | None = None
    """The message that the model reads instead, if the call failed, timed out or was not approved."""
    seconds: float = 0.0
    """How long the call took."""


class AgentStep(msgspec.Struct, frozen=True):
    """One assistant turn of an agent. The last step is the answer, and has no calls."""

    text: str
    """The turn's text, without reasoning and tool calls."""
    reasoning: str
    """The reasoning that came before the text or the calls."""
    calls: list[ToolRun]
    """The turn's tool calls, with their outcomes."""


class Beam(msgspec.Struct, frozen=True):
    """One result of a beam search."""

    text: str
    token_ids: list[int]
    score: float
    """The sum of its log-probabilities, divided by its length to the power of `length_penalty`."""


class FieldDetails(msgspec.Struct, frozen=True, omit_defaults=True):
    """How far one field of a value can be trusted, and where it came from."""

    confidence: float | None = None
    """The chance that it is right. For a list or an object, that all of it is. A tool's argument has none."""
    overruled: bool = False
    """Whether the mask forbade what the model meant to write."""
    span: tuple[int, int] | None = None
    """For a quote that is not empty: `source[start:end]` is its text."""
    conflicts: list[Any] = []
    """Other values that `extract` found for it in other parts of a long document."""


class Details(msgspec.Struct, frozen=True, omit_defaults=True, tag="details"):
    """The tokens, probabilities and usage behind a variable's value.

    Log-probabilities are the model's raw ones, before grammar masks and temperature.
    """

    text: str
    """The generated text, before it is parsed."""
    finish_reason: Literal["stop", "length", "tool_calls"]
    """"stop" at a natural end or stop string, "length" at the token limit, "tool_calls" after calls."""
    token_ids: list[int] = []
    """The output tokens."""
    logprobs: list[float] = []
    """The log-probability of each output token, unless `logprobs=False` was given."""
    top_logprobs: list[Alternatives] = []
    """With `top_logprobs`: each position's most probable `(token id, log-probability)` pairs."""
    prompt_token_ids: list[int] = []
    """With `prompt_logprobs`: the prompt's tokens."""
    prompt_logprobs: list[float | None] = []
    """With `prompt_logprobs`: the log-probability of each prompt token, and None for the first."""
    prompt_top_logprobs: list[Alternatives] = []
    """With `prompt_logprobs=n`: the `n` most probable tokens at each position of the prompt."""
    probabilities: dict[str, float] = {}
    """For `select`: each option's probability, normalized to sum to 1."""
    total_probability: float | None = None
    """For `select`: the sum of the options' probabilities before they were normalized."""
    steered: bool = False
    """Whether `on_budget="close"` had to steer the value to an end."""
    beams: list[Beam] = []
    """For beam search: each beam's `text`, `token_ids` and `score`, best first."""
    reasoning: str = ""
    """The model's reasoning, which is not part of `text`."""
    tool_calls: list[ToolCall] = []
    """The tool calls in the turn. An agent's answer has none: see `steps`."""
    steps: list[AgentStep] = []
    """For `agent`: every turn, with the answer last."""
    usage: Usage = Usage()
    """Token counts for this call, or summed over an agent's steps."""
    confidence: float | None = None
    """The chance that a constrained or selected value is right. `logprobs=False` leaves it out."""
    fields: dict[str, FieldDetails] = {}
    """The `FieldDetails` of each part of a JSON value, by JSON pointer. A value without parts is at ""."""
    stop_string: str | None = None
    """The stop string that ended the text, if one did."""


class Context(msgspec.Struct, frozen=True, tag="context"):
    """A state's context, as returned for `Describe`."""

    text: str
    messages: list[dict[str, Any]]
    token_ids: list[int] = []
    tokens_left: int | None = None
    """With the tokens: how many more the context can hold."""


class Embeddings(msgspec.Struct, frozen=True, tag="embeddings"):
    vectors: list[bytes]
    """Each is an array of float32."""
    tokens: int


class Saved(msgspec.Struct, frozen=True, tag="saved"):
    transcript: Transcript
    model: ModelIdentity


class Checked(msgspec.Struct, frozen=True, tag="checked"):
    is_valid: bool


Outcome = Details | Context | Embeddings | Saved | Checked | None


class _Event(msgspec.Struct, frozen=True, omit_defaults=True, tag=str.lower):
    pass


class Started(_Event, frozen=True):
    """The request is valid, its grammar is compiled, and it is queued."""

    id: int
    prompt_tokens: int


class Delta(_Event, frozen=True):
    """Streamed output that can no longer be rolled back. A request's deltas add up to its `Details`."""

    id: int
    text: str
    token_ids: list[int] = []
    logprobs: list[float] = []
    top_logprobs: list[Alternatives] = []
    reasoning: str = ""
    tool_calls: list[CallDelta] = []


class Span(msgspec.Struct, frozen=True, array_like=True):
    """Consecutive tokens of a traced call that have the same origin."""

    origin: Literal["cached", "computed", "sampled", "forced", "selected"]
    text: str
    tokens: int


class Traced(_Event, frozen=True):
    """A call's token origins and timings. It is sent just before the call's `Done` or `Failed`."""

    id: int
    spans: list[Span]
    queued_seconds: float
    reading_seconds: float
    """Time in prefill."""
    writing_seconds: float
    """Time in decode."""
    thumbnails: list[bytes] = []
    """A small JPEG of each image that `spans` show."""


class Done(_Event, frozen=True):
    id: int
    outcome: Outcome = None
    writing_seconds: float = 0.0
    """A model call's time from its first token to its last, for clients that did not stream it."""


class Failed(_Event, frozen=True):
    id: int
    failure: Failure
    cause: int
    """The id of the request that failed first: an earlier one, if this one was queued behind it."""


class Ended(_Event, frozen=True):
    """A session's last event, sent once its pages are released. Open requests get no further event."""

    usage: Usage
    failure: Failure | None = None


Event = Started | Delta | Traced | Done | Failed | Ended


class Stats(msgspec.Struct, frozen=True):
    """A snapshot of the engine's KV cache and scheduler. A page holds 16 tokens."""

    pages_total: int
    """The size of the KV cache."""
    pages_in_use: int
    """Pages that running programs hold."""
    pages_cached: int
    """Pages that no program holds, kept for prefix caching until they are evicted."""
    page_copies: int
    """Copy-on-write page copies since the engine started."""
    preemptions: int
    """Sequences preempted for lack of pages since the engine started."""
    steps: int
    """Engine steps since the engine started."""
    running: int
    """Sequences in the running batch."""
    waiting: int
    """Sequences queued for admission."""
    cache_bytes: int = 0
    """The memory of all pages in use or cached, those of sliding windows and recurrent states included."""
