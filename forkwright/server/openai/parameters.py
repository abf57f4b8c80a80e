"""The parameters that completions and chat share, and those that neither supports."""

import re
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta
from starlette.requests import Request

from forkwright.protocol.errors import InputError
from forkwright.protocol.operations import SessionOptions
from forkwright.protocol.sampling import Sampling, SamplingArguments
from forkwright.server.errors import bad_parameter
from forkwright.server.openai.models import check_model
from forkwright.server.service import Service, service_of
from forkwright.server.wire import read

T = TypeVar("T")

Body = dict[str, Any]
Neutral = dict[str, tuple[object, ...]]
"""Parameters that we do not implement, each with the values at which it changes nothing."""

# To ignore one of these would give an answer other than the one asked for. Unknown names are ignored,
# since clients send many that only label a request.
UNSUPPORTED: Neutral = {
    # OpenAI
    "audio": (),
    "best_of": (1,),
    "function_call": ("none",),
    "functions": ([],),
    "modalities": (["text"],),
    "suffix": ("",),
    "verbosity": ("medium",),
    "web_search_options": (),
    # vLLM
    "allowed_token_ids": (),
    "bad_words": ([],),
    "chat_template": (),
    "documents": ([],),
    "guided_whitespace_pattern": (),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "skip_special_tokens": (True,),
    "structural_tag": (),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    # SGLang and llama.cpp
    "ebnf": (),
    "grammar": ("",),
    "json_schema": (),
    "lora_path": (),
    "mirostat": (0,),
    "n_predict": (),
    "regex": (),
    "repeat_penalty": (1,),
    "stop_regex": (),
    "typical_p": (1,),
}


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class Shared(msgspec.Struct):
    model: str = ""
    n: Annotated[int, Meta(ge=1)] = 1
    stream: bool = False
    stream_options: StreamOptions | None = None
    cache_salt: Annotated[str, Meta(min_length=1, max_length=1024)] | None = None
    priority: Annotated[int, Meta(ge=-(2**31), lt=2**31)] = 0

    def session_options(self, service: Service) -> SessionOptions:
        adapter = self.model if self.model in service.adapters else None
        return SessionOptions(
            adapter=adapter, stream=self.stream, cache_salt=self.cache_salt, priority=self.priority
        )


async def read_body(request: Request, unsupported: Neutral) -> Body:
    """Without its nulls, which ask for the default."""
    body = {name: value for name, value in (await read(request, Body)).items() if value is not None}
    check_model(service_of(request), body.get("model"))
    for name, neutral in unsupported.items():
        if name in body and body[name] not in neutral:
            raise bad_parameter(
                name, f"is supported only as {_json(neutral[0])}" if neutral else "is not supported"
            )
    return body


def parse(value: object, shape: type[T], name: str = "") -> T:
    """`name` says where in the body the value lies."""
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$")
        if missing := re.fullmatch(r"Object missing required field `(\w+)`", problem):
            raise bad_parameter(f"{name}{path[:-1]}.{missing[1]}".lstrip("."), "is required") from None
        raise bad_parameter(f"{name}{path[:-1]}".lstrip("."), f"is not valid: {problem:.200}") from None


def sampling_of(body: Body) -> Sampling:
    given = {name: body[name] for name in SamplingArguments.__annotations__ if name in body}
    try:
        return Sampling.of(given)
    except InputError as error:
        vars(error)["param"] = next((name for name in given if not _is_valid(name, given[name])), None)
        raise


def _is_valid(name: str, value: object) -> bool:
    try:
        Sampling.of({name: value})
    except InputError:
        return False
    return True


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
