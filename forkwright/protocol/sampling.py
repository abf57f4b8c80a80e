"""Sampling arguments, under OpenAI's and vLLM's names, with their limits."""

from collections.abc import Mapping
from typing import Annotated, Any, TypedDict

import msgspec
from msgspec import Meta

from forkwright.protocol.errors import InputError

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
        """Validate users' arguments, accepting OpenAI's and vLLM's aliases."""
        try:
            return msgspec.convert(_normalized(arguments), cls, str_keys=True)
        except msgspec.ValidationError as error:
            problem, _, path = str(error).partition(" - at ")
            name = next((name for name in arguments if f"$.{name}" in path), None)
            given = f" {name}={arguments[name]!r:.60}" if name else ""
            raise InputError(f"Bad sampling argument{given}: {problem}") from None

    def over(self, defaults: "Sampling") -> "Sampling":
        """These parameters, with the unset ones taken from `defaults`."""
        chosen = {name: value for name, value in msgspec.structs.asdict(self).items() if value is not None}
        return msgspec.structs.replace(defaults, **chosen)


def _normalized(arguments: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in arguments.items() if value is not None}
    if "max_completion_tokens" in given:
        given["max_tokens"] = given.pop("max_completion_tokens")
    if isinstance(given.get("stop"), str):
        given["stop"] = [given["stop"]]
    if type(given.get("logprobs")) is int:
        given["top_logprobs"], given["logprobs"] = given["logprobs"], True
    if isinstance(given.get("prompt_logprobs"), bool):
        given["prompt_logprobs"] = 0 if given["prompt_logprobs"] else None
    return given
