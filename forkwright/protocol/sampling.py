"""Sampling arguments, under OpenAI's and vLLM's names, with their limits."""

import re
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, TypedDict

import msgspec
from msgspec import Meta

from forkwright.protocol.errors import InputError

NO_LIMIT = 2**31 - 1
"""The largest count. As `max_tokens` it means the rest of the context."""

_GREEDY_TOP_P = 1e-9
"""Stands for a `top_p` of 0: only the most probable token is left. A later `top_p` can still override it."""

_ALIASES = {"max_tokens": "max_completion_tokens", "top_logprobs": "logprobs"}

_Count = Annotated[int, Meta(ge=0, lt=2**31)]
_Alternatives = Annotated[int, Meta(ge=0, le=20)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_StopString = Annotated[str, Meta(min_length=1, max_length=256)]


class SamplingArguments(TypedDict, total=False):
    """The keyword arguments that make a `Sampling`, for type checkers and editors."""

    max_tokens: int | None
    max_completion_tokens: int | None
    min_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | list[str] | tuple[str, ...] | None
    stop_token_ids: list[int] | tuple[int, ...] | None
    include_stop_str_in_output: bool | None
    ignore_eos: bool | None
    logprobs: bool | int | None
    top_logprobs: int | None
    prompt_logprobs: bool | int | None
    beam_width: int | None
    length_penalty: float | None


class Sampling(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Sampling parameters. One that is unset falls back to the run's default, then to the model's."""

    max_tokens: _Count | None = None
    min_tokens: _Count | None = None
    temperature: Annotated[float, Meta(ge=0, le=1000)] | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.001, le=1000)] | None = None
    logit_bias: dict[_Count, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    seed: int | None = None
    stop: Annotated[tuple[_StopString, ...], Meta(max_length=64)] | None = None
    stop_token_ids: Annotated[tuple[_Count, ...], Meta(max_length=1024)] | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    logprobs: bool | None = None
    top_logprobs: _Alternatives | None = None
    prompt_logprobs: _Alternatives | None = None
    """Score the prompt too, with this many alternatives for each token."""
    beam_width: Annotated[int, Meta(ge=1, le=64)] | None = None
    length_penalty: Annotated[float, Meta(ge=-10, le=10)] | None = None

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> "Sampling":
        """Validate users' arguments, accepting OpenAI's and vLLM's aliases, and `5.0` or `"5"` for 5."""
        try:
            return msgspec.convert(_normalized(arguments), cls, strict=False, str_keys=True)
        except msgspec.ValidationError as error:
            raise _bad_argument(arguments, error) from None

    def over(self, defaults: "Sampling") -> "Sampling":
        """These parameters, with the unset ones taken from `defaults`."""
        chosen = {name: value for name, value in msgspec.structs.asdict(self).items() if value is not None}
        return msgspec.structs.replace(defaults, **chosen)


def _normalized(arguments: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in arguments.items() if value is not None}
    if "max_completion_tokens" in given:
        given["max_tokens"] = given.pop("max_completion_tokens")
    for name in ("max_tokens", "top_k"):
        if isinstance(given.get(name), int | float) and given[name] > NO_LIMIT:
            given[name] = NO_LIMIT
    if type(given.get("top_p")) in (int, float) and given["top_p"] == 0:
        given["top_p"] = _GREEDY_TOP_P
    if isinstance(stop := given.get("stop"), str | list | tuple):
        given["stop"] = list(filter(None, [stop] if isinstance(stop, str) else stop))
    if type(given.get("logprobs")) in (int, float):
        given["top_logprobs"], given["logprobs"] = given["logprobs"], True
    if isinstance(given.get("prompt_logprobs"), bool):
        given["prompt_logprobs"] = 0 if given["prompt_logprobs"] else None
    return given


def _bad_argument(arguments: Mapping[str, Any], cause: msgspec.ValidationError) -> InputError:
    """The error for a failed conversion. Its `param` names the argument as the caller did."""
    problem, _, path = str(cause).partition(" - at ")
    if not (field := re.search(r"\$\.(\w+)", path)):
        return InputError(f"Bad sampling argument: {problem:.200}")
    alias = _ALIASES.get(field[1], "")
    name = field[1] if arguments.get(alias) is None or isinstance(arguments[alias], bool) else alias
    error = InputError(f"Bad sampling argument {name}={reprlib.repr(arguments[name]):.60}: {problem}")
    vars(error)["param"] = name
    return error
