"""`/v1/messages` and `/v1/messages/count_tokens`."""

import hashlib
import secrets
from collections.abc import AsyncGenerator, Iterator
from contextlib import ExitStack

import msgspec
from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response

from forkwright.protocol.events import Details, Started, Usage
from forkwright.protocol.sampling import Sampling
from forkwright.server.anthropic.request import MessagesRequest
from forkwright.server.core.blocks import Block, BlockEvent, ReplyBlocks, partial_arguments
from forkwright.server.core.parameters import (
    Body,
    CommonParameters,
    NoOpValues,
    parse,
    read_body,
    sampling_of,
)
from forkwright.server.core.session import AsyncSession, token_ids_of
from forkwright.server.errors import anthropic_status_and_body, bad_parameter
from forkwright.server.service import service_of
from forkwright.server.wire import EventStream, Json, encode_named_event, json_response

_UNSUPPORTED: NoOpValues = {
    "compaction": (),
    "container": (),
    "mcp_servers": ([],),
    "n": (1,),
    "beam_width": (),
}
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}
"""For each kind of block, the type of its deltas and the key of their text."""


async def create_message(request: Request) -> Response:
    service, body = service_of(request), await read_body(request, _UNSUPPORTED)
    given, parameters, sampling = parse(body, MessagesRequest), parse(body, CommonParameters), _sampling(body)
    chat = given.chat()
    # A prompt is computed only for the sake of a token.
    only_caches = sampling.max_tokens == 0 and not parameters.stream
    sampling = replace(sampling, max_tokens=1) if only_caches else sampling
    operations = [*chat.edits(), chat.generate(sampling, given.constraint())]
    with ExitStack() as stack:
        session = AsyncSession(service.backend, parameters.session_options(service), operations)
        stack.callback(session.close)
        encoder = _MessageEncoder(ReplyBlocks(session), parameters.model or service.model, sampling)
        if not parameters.stream:
            message = await encoder.whole()
            return json_response(_without_output(message) if only_caches else message)
        # The status goes out with the headers, so they wait until the request can no longer be rejected.
        started = await session.started()
        return EventStream(encoder.stream(started), stack.pop_all().close, _encode_error)


async def count_tokens(request: Request) -> Response:
    chat = parse(await read_body(request, {}), MessagesRequest).chat()
    [ids] = await token_ids_of(service_of(request).backend, [chat.prompt()])
    return json_response({"input_tokens": len(ids)})


def _sampling(body: Body) -> Sampling:
    if "max_tokens" not in body:
        raise bad_parameter("max_tokens", "is required")
    return sampling_of(body | {"stop": parse(body.get("stop_sequences", []), list[str], "stop_sequences")})


class _MessageEncoder:
    def __init__(self, reply: ReplyBlocks, model: str, sampling: Sampling) -> None:
        self._reply = reply
        self._max_tokens = sampling.max_tokens or 0
        self._message: Json = {
            "id": f"msg_{secrets.token_hex(16)}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "stop_details": None,
            "container": None,
        }

    async def whole(self) -> Json:
        content = [_content(block) async for step, block, *_ in self._reply.events() if step == "end"]
        details = self._reply.details
        return self._message | self._ending(details) | {"content": content, "usage": _usage(details.usage)}

    async def stream(self, started: Started) -> AsyncGenerator[bytes, None]:
        message = self._message | {"usage": _usage(Usage(started.prompt_tokens))}
        yield encode_named_event({"type": "message_start", "message": message})
        async for event in self._reply.events():
            yield b"".join(encode_named_event(each | {"index": event.block.index}) for each in _events(event))
        ending, usage = self._ending(self._reply.details), _usage(self._reply.details.usage)
        yield encode_named_event({"type": "message_delta", "delta": ending, "usage": usage})
        yield encode_named_event({"type": "message_stop"})

    def _ending(self, details: Details) -> Json:
        if details.finish_reason == "length":
            is_at_limit = details.usage.generated_tokens >= self._max_tokens
            reason = "max_tokens" if is_at_limit else "model_context_window_exceeded"
        elif details.finish_reason == "tool_calls":
            reason = "tool_use"
        else:
            reason = "stop_sequence" if details.stop_string else "end_turn"
        return {"stop_reason": reason, "stop_sequence": details.stop_string}


def _without_output(message: Json) -> Json:
    ending = {"stop_reason": "max_tokens", "stop_sequence": None}
    usage = message["usage"] | {"output_tokens": 0, "output_tokens_details": {"thinking_tokens": 0}}
    return message | ending | {"content": [], "usage": usage}


def _events(event: BlockEvent) -> Iterator[Json]:
    step, block, piece, _ = event
    if step == "start":
        yield {"type": "content_block_start", "content_block": _content(block)}
    elif step == "grow":
        kind, key = _DELTAS[block.kind]
        yield {"type": "content_block_delta", "delta": {"type": kind, key: piece}}
    else:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": _signature(block)}
            yield {"type": "content_block_delta", "delta": delta}
        yield {"type": "content_block_stop"}


def _content(block: Block) -> Json:
    if call := block.call:
        is_whole = block.text and not block.is_cut
        arguments = msgspec.Raw(block.text) if is_whole else partial_arguments(block.text)
        caller = {"type": "direct"}
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments, "caller": caller}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _signature(block)}
    return {"type": "text", "text": block.text, "citations": None}


def _signature(block: Block) -> str:
    """It is never checked, but clients send reasoning back only if it has one."""
    return hashlib.sha256(block.text.encode()).hexdigest() if block.text else ""


def _usage(usage: Usage) -> Json:
    """The three counts of input add up to the prompt. Caching is free, so creation stays 0."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.generated_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        **dict.fromkeys(("cache_creation", "inference_geo", "server_tool_use", "service_tier")),
    }


def _encode_error(error: Exception) -> bytes:
    return encode_named_event(anthropic_status_and_body(error)[1])
