"""Reads a request's body, and the parameters that every API shares."""

import re
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta
from starlette.requests import Request

from forkwright.protocol.errors import NotFoundError
from forkwright.protocol.operations import SessionOptions
from forkwright.protocol.sampling import NO_LIMIT, Sampling, SamplingArguments
from forkwright.server.errors import bad_parameter
from forkwright.server.service import Service, service_of
from forkwright.server.wire import read_json

T = TypeVar("T")

Body = dict[str, Any]
NoOpValues = dict[str, tuple[object, ...]]
"""Unimplemented parameters, each with the values that have no effect and are therefore accepted."""

# What clients of llama.cpp and vLLM send for "no limit" or "off", each with the value that it stands for.
_PLACEHOLDERS: dict[str, tuple[object, object]] = {
    "max_tokens": (-1, NO_LIMIT),
    "max_completion_tokens": (-1, NO_LIMIT),
    "seed": (-1, None),
    "repetition_penalty": (0, 1),
    "logit_bias": ([], None),
}


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class CommonParameters(msgspec.Struct):
    model: str = ""
    n: Annotated[int, Meta(ge=1)] = 1
    stream: bool = False
    stream_options: StreamOptions | None = None
    cache_salt: Annotated[str, Meta(min_length=1, max_length=1024)] | None = None
    priority: Annotated[int, Meta(ge=-(2**31), lt=2**31)] = 0

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def session_options(self, service: Service) -> SessionOptions:
        adapter = self.model if self.model in service.adapters else None
        return SessionOptions(
            adapter=adapter, stream=self.stream, cache_salt=self.cache_salt, priority=self.priority
        )


def check_model(service: Service, name: object, *others: str) -> None:
    """Raises unless `name` is the served model, an adapter, among `others`, or empty, for the model."""
    names = (service.model, *service.adapters, *others)
    if name and name not in names:
        known = ", ".join(map(repr, names))
        error = NotFoundError(f"The model {name!r:.100} does not exist: this server has {known}")
        vars(error).update(param="model", code="model_not_found")
        raise error


def check_fan_out(service: Service, prompts: int, n: int) -> None:
    if prompts * n > (limit := service.limits.max_fan_out):
        name = "prompt" if prompts > limit else "n"
        raise bad_parameter(name, f"asks for {prompts * n} choices in all, but the limit is {limit}")


async def read_body(request: Request, unsupported: NoOpValues) -> Body:
    """Reads the JSON body, checks `model` and `unsupported`, and drops nulls, which mean the default."""
    body = {name: value for name, value in (await read_json(request, Body)).items() if value is not None}
    check_model(service_of(request), body.get("model"))
    for name, no_op_values in (unsupported | {"best_of": (1, body.get("n"))}).items():
        if name in body and body[name] not in no_op_values:
            raise bad_parameter(
                name, f"is supported only as {_json(no_op_values[0])}" if no_op_values else "is not supported"
            )
    return body


def parse(value: object, shape: type[T], name: str = "") -> T:
    """Converts `value` to a msgspec type. `name` is the value's path in the body, for error messages.

    As in vLLM, a number may be written as `5.0` or `"5"`.
    """
    try:
        return msgspec.convert(value, shape, strict=False)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$")
        if missing := re.fullmatch(r"Object missing required field `(\w+)`", problem):
            raise bad_parameter(f"{name}{path[:-1]}.{missing[1]}".lstrip("."), "is required") from None
        raise bad_parameter(f"{name}{path[:-1]}".lstrip("."), f"is not valid: {problem:.200}") from None


def sampling_of(body: Body) -> Sampling:
    given = {name: body[name] for name in SamplingArguments.__annotations__ if name in body}
    if "n_predict" in body:
        given.setdefault("max_tokens", body["n_predict"])
    for name, (placeholder, meaning) in _PLACEHOLDERS.items():
        if given.get(name) == placeholder:
            given[name] = meaning
    return Sampling.of(given)


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
