"""`/v1/chat/completions`."""

from collections.abc import Iterator

from starlette.requests import Request
from starlette.responses import Response

from forkwright.protocol.events import Delta, Details
from forkwright.protocol.sampling import Sampling
from forkwright.protocol.tools import CallDelta, ToolCall
from forkwright.server.core.generation import GenerationRequest
from forkwright.server.core.parameters import (
    CommonParameters,
    check_fan_out,
    parse,
    read_body,
    sampling_of,
)
from forkwright.server.errors import bad_parameter
from forkwright.server.openai.constraints import constraint_of
from forkwright.server.openai.conversation import chat_of
from forkwright.server.openai.envelope import respond
from forkwright.server.openai.logprobs import chat_logprobs
from forkwright.server.openai.unsupported import UNSUPPORTED
from forkwright.server.service import Service, service_of
from forkwright.server.wire import Json

_UNSUPPORTED = UNSUPPORTED | {"add_special_tokens": (False,), "echo": (False,)}


async def chat_completions(request: Request) -> Response:
    service, body = service_of(request), await read_body(request, _UNSUPPORTED)
    chat, parameters = chat_of(body), parse(body, CommonParameters)
    check_fan_out(service, 1, parameters.n)
    sampling = sampling_of(body)
    if sampling.top_logprobs and not sampling.logprobs:
        raise bad_parameter("top_logprobs", "needs logprobs to be true")
    if body.get("add_generation_prompt") is False and not chat.continues:
        raise bad_parameter("add_generation_prompt", "can be false only with continue_final_message")
    generate = chat.generate(sampling, constraint_of(body))
    generation = GenerationRequest(
        [chat.edits()], parameters.n, generate, parameters.session_options(service)
    )
    return await respond(service, parameters, generation, _ChatEncoder(service, sampling))


class _ChatEncoder:
    id_prefix = "chatcmpl"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, service: Service, sampling: Sampling) -> None:
        self._service = service
        self._wants_logprobs = bool(sampling.logprobs)
        self._tool_calls_started: dict[int, int] = {}
        """By choice index. A choice is present once its role has been sent."""

    def encode(self, index: int, details: Details) -> Json:
        content = details.text or (None if details.tool_calls else "")
        message = {
            "role": "assistant",
            "content": content,
            "refusal": None,
            "annotations": [],
            **_reasoning(details),
        }
        if details.tool_calls:
            message["tool_calls"] = [_tool_call(call) for call in details.tool_calls]
        logprobs = self._logprobs(details)
        return {
            "index": index,
            "message": message,
            "logprobs": logprobs,
            "finish_reason": details.finish_reason,
        }

    def encode_delta(self, index: int, delta: Delta) -> Iterator[Json]:
        yield from self._role_chunk(index)
        fields = _reasoning(delta)
        if delta.text:
            fields["content"] = delta.text
        if delta.tool_calls:
            fields["tool_calls"] = [self._tool_call_delta(index, call) for call in delta.tool_calls]
        if fields or self._wants_logprobs:
            yield _chunk(index, fields) | {"logprobs": self._logprobs(delta)}

    def encode_finish(self, index: int, details: Details) -> Iterator[Json]:
        yield from self._role_chunk(index)
        fields = {} if details.text or details.tool_calls else {"content": ""}
        yield _chunk(index, fields) | {"finish_reason": details.finish_reason}

    def _role_chunk(self, index: int) -> Iterator[Json]:
        """Sends the role alone, since OpenAI's SDK counts the log-probabilities of a first chunk twice."""
        if index not in self._tool_calls_started:
            self._tool_calls_started[index] = 0
            yield _chunk(index, {"role": "assistant"})

    def _tool_call_delta(self, index: int, call: CallDelta) -> Json:
        """Sends a call's id and name only in its first delta, since clients concatenate repeated fields."""
        if call.index < self._tool_calls_started[index]:
            return {"index": call.index, "function": {"arguments": call.arguments}}
        self._tool_calls_started[index] = call.index + 1
        return {"index": call.index, **_tool_call(call)}

    def _logprobs(self, output: Details | Delta) -> Json | None:
        return chat_logprobs(self._service.vocabulary.display_bytes, output) if self._wants_logprobs else None


def _chunk(index: int, fields: Json) -> Json:
    return {"index": index, "delta": fields, "logprobs": None, "finish_reason": None}


def _tool_call(call: ToolCall | CallDelta) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _reasoning(output: Details | Delta) -> Json:
    """The reasoning text, under both of the field names that clients look for."""
    return dict.fromkeys(("reasoning", "reasoning_content"), output.reasoning) if output.reasoning else {}
