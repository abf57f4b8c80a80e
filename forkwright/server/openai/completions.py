"""`/v1/completions`."""

import copy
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
from forkwright.server.core.parameters import (
    Body,
    CommonParameters,
    check_fan_out,
    parse,
    read_body,
    sampling_of,
)
from forkwright.server.core.session import token_ids_of
from forkwright.server.openai.constraints import constraint_of
from forkwright.server.openai.envelope import respond
from forkwright.server.openai.logprobs import CompletionLogprobs
from forkwright.server.openai.unsupported import UNSUPPORTED
from forkwright.server.service import Service, service_of
from forkwright.server.wire import Json

DEFAULT_MAX_TOKENS = 16
"""OpenAI's default. It does not apply to constrained output, which it would usually cut off."""

Prompt = str | tuple[int, ...]

_UNSUPPORTED = UNSUPPORTED | {"add_special_tokens": (True,), "messages": ([],), "tools": ([],)}


class CompletionRequest(msgspec.Struct):
    prompt: str | Annotated[list[Any], Meta(min_length=1)]
    echo: bool = False

    @property
    def is_batch(self) -> bool:
        return isinstance(self.prompt, list) and not isinstance(self.prompt[0], int | float)

    def prompts(self) -> list[Prompt]:
        if self.is_batch:
            return parse(self.prompt, list[Prompt], "prompt")
        return [
            self.prompt if isinstance(self.prompt, str) else parse(self.prompt, tuple[int, ...], "prompt")
        ]


async def completions(request: Request) -> Response:
    service, body = service_of(request), await read_body(request, _UNSUPPORTED)
    completion, parameters = parse(body, CompletionRequest), parse(body, CommonParameters)
    check_fan_out(service, len(completion.prompt) if completion.is_batch else 1, parameters.n)
    constraint, prompts = constraint_of(body), completion.prompts()
    sampling = _sampling(body, completion.echo, is_unconstrained=constraint is None)
    edits = _edits(prompts)
    if sampling.logprobs and not completion.echo:
        # Log-probabilities must be conditioned on the exact prompt, so send ids, which skip token healing.
        # With `echo`, asking for the prompt's log-probabilities already turns healing off.
        edits = _edits(await token_ids_of(service.backend, edits))
    generate = Generate(0, 0, sampling, constraint, on_budget="cut")
    generation = GenerationRequest(edits, parameters.n, generate, parameters.session_options(service))
    echoes = [prompt if completion.echo else "" for prompt in prompts]
    encoder = _CompletionEncoder(service, sampling, echoes, parameters.n)
    return await respond(service, parameters, generation, encoder)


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

    def __init__(self, service: Service, sampling: Sampling, echoes: Sequence[Prompt], n: int) -> None:
        """`echoes` has an entry for each prompt, which its `n` choices share."""
        self._vocabulary = service.vocabulary
        self._echoes = echoes
        self._n = n
        self._wants_logprobs = bool(sampling.logprobs)
        self._wants_prompt_logprobs = sampling.prompt_logprobs is not None
        self._starts: dict[int, tuple[str, CompletionLogprobs]] = {}
        """By prompt index."""
        self._logprobs: dict[int, CompletionLogprobs] = {}
        """By choice index. A choice is present once its echo has been sent."""

    def encode(self, index: int, details: Details) -> Json:
        return self._choice(index, details) | {"finish_reason": details.finish_reason}

    def encode_delta(self, index: int, delta: Delta) -> Iterator[Json]:
        # The prompt's log-probabilities must be sent first, but arrive only with the result.
        if not self._wants_prompt_logprobs and (delta.text or self._wants_logprobs):
            yield self._choice(index, delta)

    def encode_finish(self, index: int, details: Details) -> Iterator[Json]:
        rest = details if self._wants_prompt_logprobs else Delta(index, "")
        yield self._choice(index, rest) | {"finish_reason": details.finish_reason}

    def _choice(self, index: int, output: Details | Delta) -> Json:
        echo = ""
        if index not in self._logprobs:
            echo, start = self._start(index // self._n, output)
            self._logprobs[index] = copy.copy(start)
        logprobs = self._logprobs[index].encode(output) if self._wants_logprobs else None
        return {"index": index, "text": echo + output.text, "logprobs": logprobs, "finish_reason": None}

    def _start(self, prompt_index: int, output: Details | Delta) -> tuple[str, CompletionLogprobs]:
        """A prompt's echo and log-probabilities, which are encoded for the first of its choices."""
        if prompt_index not in self._starts:
            prompt, logprobs = self._echoes[prompt_index], CompletionLogprobs(self._vocabulary)
            echo = prompt if isinstance(prompt, str) else self._vocabulary.display_text(prompt)
            if self._wants_prompt_logprobs and isinstance(output, Details):
                logprobs.read_prompt(output, echo)
            self._starts[prompt_index] = echo, logprobs
        return self._starts[prompt_index]
