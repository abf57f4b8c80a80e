"""The response that completions and chat share: `id`, `choices` and `usage`, whole or streamed in chunks."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import ExitStack, closing
from functools import partial
from typing import Protocol

import msgspec
from starlette.responses import Response

from forkwright.protocol.events import Delta, Details, Usage
from forkwright.server.core.generation import GenerationRequest, RunningChoices
from forkwright.server.core.parameters import CommonParameters
from forkwright.server.service import Service
from forkwright.server.wire import EventStream, Json, encode_event, field_details, offload_if

_MAX_COST_ON_LOOP = 256
"""A few milliseconds' work, if each token has 20 alternatives."""


class ChoiceEncoder(Protocol):
    """Builds the entries of `choices` in one route's format."""

    id_prefix: str
    response_object: str
    chunk_object: str

    def encode(self, index: int, details: Details) -> Json:
        """A finished choice, for a response that is not streamed."""

    def encode_delta(self, index: int, delta: Delta) -> Iterator[Json]:
        """The entries that stream a delta. Each is sent as a chunk of its own."""

    def encode_finish(self, index: int, details: Details) -> Iterator[Json]:
        """The entries that end a streamed choice."""


async def respond(
    service: Service, parameters: CommonParameters, request: GenerationRequest, encoder: ChoiceEncoder
) -> Response:
    envelope = {
        "id": f"{encoder.id_prefix}-{secrets.token_hex(16)}",
        "object": encoder.chunk_object if parameters.stream else encoder.response_object,
        "created": int(time.time()),
        "model": parameters.model or service.model,
    }
    with ExitStack() as stack:
        choices = stack.enter_context(closing(RunningChoices(service.backend, request)))
        if not parameters.stream:
            results = await choices.results()
            return await _whole(results, encoder, envelope | {"usage": _encode_usage(choices.usage())})
        # The status goes out with the headers, so they wait until the request can no longer be rejected.
        await choices.wait_until_started()
        chunks = _stream(choices, encoder, envelope, parameters.include_usage)
        return EventStream(chunks, stack.pop_all().close)


async def _whole(results: list[Details], encoder: ChoiceEncoder, envelope: Json) -> Response:
    """Encodes one choice at a time, so that only one exists as Python objects, and a disconnect stops it."""

    def encode(index: int) -> bytes:
        choice = encoder.encode(index, results[index]) | field_details(results[index])
        return (b"," if index else b"") + msgspec.json.encode(choice)

    is_long = sum(map(_encoding_cost, results)) > _MAX_COST_ON_LOOP
    encoded = [await offload_if(is_long, partial(encode, index)) for index in range(len(results))]
    # Unlike msgspec, `join` releases the GIL while it copies what may be hundreds of megabytes.
    parts = [msgspec.json.encode(envelope)[:-1], b',"choices":[', *encoded, b"]}"]
    return Response(await offload_if(is_long, partial(b"".join, parts)), media_type="application/json")


async def _stream(
    choices: RunningChoices, encoder: ChoiceEncoder, envelope: Json, include_usage: bool
) -> AsyncGenerator[bytes, None]:
    def encode(index: int, output: Delta | Details) -> bytes:
        if isinstance(output, Delta):
            entries = encoder.encode_delta(index, output)
        else:
            *earlier, last = encoder.encode_finish(index, output)
            entries = iter([*earlier, last | field_details(output)])
        return b"".join([encode_event(envelope | {"choices": [entry]}) for entry in entries])

    spent = 0
    while not choices.is_finished:
        index, output = await choices.next_output()
        cost = _encoding_cost(output)
        if chunks := await offload_if(cost > _MAX_COST_ON_LOOP, partial(encode, index, output)):
            yield chunks
        # Neither reading a backlog of outputs nor sending them gives other requests a turn.
        if (spent := spent + cost) > _MAX_COST_ON_LOOP:
            spent = 0
            await asyncio.sleep(0)
    if include_usage:
        yield encode_event(envelope | {"choices": [], "usage": _encode_usage(choices.usage())})
    yield b"data: [DONE]\n\n"


def _encoding_cost(output: Delta | Details) -> int:
    """An estimate of the time to encode an output, counted in tokens with log-probabilities."""
    if isinstance(output, Delta):
        return 1 + len(output.logprobs)
    return 1 + len(output.logprobs) + len(output.prompt_logprobs)


def _encode_usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.generated_tokens,
        "total_tokens": usage.prompt_tokens + usage.generated_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
