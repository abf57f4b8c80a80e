"""`/v1/completions`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta
from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response

from forkwright.protocol.events import Delta, Details
from forkwright.protocol.operations import Append, AppendTokens, Edit, Generate
from forkwright.protocol.sampling import Sampling
from forkwright.server.core.generation import GenerationRequest
from forkwright.server.core.session import token_ids_of
from forkwright.server.openai.constraints import constraint_of
from forkwright.server.openai.envelope import Json, respond
from forkwright.server.openai.logprobs import CompletionLogprobs
from forkwright.server.openai.parameters import (
    UNSUPPORTED,
    Body,
    CommonParameters,
    check_fan_out,
    parse,
    read_body,
    sampling_of,
)
from forkwright.server.service import Service, service_of

DEFAULT_MAX_TOKENS = 16
"""OpenAI's default. It does not apply to constrained output, which it would usually cut off."""

Prompt = str | tuple[int, ...]

_UNSUPPORTED = UNSUPPORTED | {"add_special_tokens": (True,), "messages": (), "tools": ([],)}


class CompletionRequest(msgspec.Struct):
    prompt: str | Annotated[list[Any], Meta(min_length=1)]
    echo: bool = False

    def prompts(self) -> list[Prompt]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        if isinstance(self.prompt[0], int):
            return [parse(self.prompt, tuple[int, ...], "prompt")]
        return parse(self.prompt, list[Prompt], "prompt")


async def completions(request: Request) -> Response:
    service, body = service_of(request), await read_body(request, _UNSUPPORTED)
    completion, parameters = parse(body, CompletionRequest), parse(body, CommonParameters)
    constraint, prompts = constraint_of(body), completion.prompts()
    check_fan_out(service, len(prompts), parameters.n)
    sampling = _sampling(body, completion.echo, is_unconstrained=constraint is None)
    edits = _edits(prompts)
    if sampling.logprobs and not completion.echo:
        # Log-probabilities must be conditioned on the exact prompt, so send ids, which skip token healing.
        # With `echo`, asking for the prompt's log-probabilities already turns healing off.
        edits = _edits(await token_ids_of(service.backend, edits))
    generate = Generate(0, 0, sampling, constraint, on_budget="cut")
    generation = GenerationRequest(edits, parameters.n, generate, parameters.session_options(service))
    echoes = [prompt if completion.echo else "" for prompt in prompts for _ in range(parameters.n)]
    return await respond(service, parameters, generation, _CompletionEncoder(service, sampling, echoes))


def _sampling(body: Body, echo: bool, is_unconstrained: bool) -> Sampling:
    sampling = sampling_of(body)
    if sampling.max_tokens is None and is_unconstrained:
        sampling = replace(sampling, max_tokens=max(DEFAULT_MAX_TOKENS, sampling.min_tokens or 0))
    if sampling.logprobs and echo:
        sampling = replace(sampling, prompt_logprobs=sampling.top_logprobs or 0)
    return sampling


def _edits(prompts: Sequence[str | Sequence[int]]) -> list[list[Edit]]:
    return [
        [Append(0, prompt, raw=True) if isinstance(prompt, str) else AppendTokens(0, tuple(prompt))]
        for prompt in prompts
    ]


class _CompletionEncoder:
    id_prefix = "cmpl"
    response_object = chunk_object = "text_completion"

    def __init__(self, service: Service, sampling: Sampling, echoes: list[Prompt]) -> None:
        self._service = service
        self._echoes = dict(enumerate(echoes))
        self._logprobs = (
            defaultdict[int, CompletionLogprobs](lambda: CompletionLogprobs(service))
            if sampling.logprobs
            else None
        )
        self._wants_prompt_logprobs = sampling.prompt_logprobs is not None

    def encode(self, index: int, details: Details) -> Json:
        return self._choice(index, details) | {"finish_reason": details.finish_reason}

    def encode_delta(self, index: int, delta: Delta) -> Iterator[Json]:
        # The prompt's log-probabilities must be sent first, but arrive only with the result.
        if not self._wants_prompt_logprobs and (delta.text or self._logprobs is not None):
            yield self._choice(index, delta)

    def encode_finish(self, index: int, details: Details) -> Iterator[Json]:
        rest = details if self._wants_prompt_logprobs else Delta(index, "")
        yield self._choice(index, rest) | {"finish_reason": details.finish_reason}

    def _choice(self, index: int, output: Details | Delta) -> Json:
        prompt = self._echoes.pop(index, "")
        echo = prompt if isinstance(prompt, str) else self._service.vocabulary.display_text(prompt)
        logprobs = None if self._logprobs is None else self._logprobs[index].encode(output, echo)
        return {"index": index, "text": echo + output.text, "logprobs": logprobs, "finish_reason": None}
