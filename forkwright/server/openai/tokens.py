"""`/tokenize` and `/detokenize`, compatible with vLLM's."""

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from forkwright.protocol.operations import Append
from forkwright.server.core.parameters import Body, parse, read_body
from forkwright.server.core.session import token_ids_of
from forkwright.server.errors import bad_parameter
from forkwright.server.openai.conversation import chat_of
from forkwright.server.service import Service, service_of
from forkwright.server.wire import json_response


class TokenizeRequest(msgspec.Struct):
    prompt: str
    add_special_tokens: bool = True


class DetokenizeRequest(msgspec.Struct):
    tokens: list[int]


async def tokenize(request: Request) -> Response:
    service = service_of(request)
    body = await read_body(request, {"chat_template": ()})
    ids = await (
        _tokenize_chat(service, body)
        if "messages" in body
        else _tokenize_prompt(service, parse(body, TokenizeRequest))
    )
    wants_names = body.get("return_token_strs")
    names = (
        [service.vocabulary.display_bytes[token].decode(errors="backslashreplace") for token in ids]
        if wants_names
        else None
    )
    return json_response(
        {"count": len(ids), "max_model_len": service.max_context, "tokens": ids, "token_strs": names}
    )


async def detokenize(request: Request) -> Response:
    service, ids = service_of(request), parse(await read_body(request, {}), DetokenizeRequest).tokens
    if len(ids) > service.max_context:
        raise bad_parameter("tokens", f"has {len(ids)} ids, but the context holds {service.max_context}")
    if ids and not 0 <= min(ids) <= max(ids) < service.vocabulary.size:
        raise bad_parameter("tokens", f"must lie between 0 and {service.vocabulary.size - 1}")
    return json_response({"prompt": service.vocabulary.display_text(ids)})


async def _tokenize_chat(service: Service, body: Body) -> list[int]:
    chat = chat_of(body)
    edits = chat.prompt() if body.get("add_generation_prompt", True) else chat.edits()
    [ids] = await token_ids_of(service.backend, [edits])
    return ids


async def _tokenize_prompt(service: Service, request: TokenizeRequest) -> list[int]:
    [ids] = await token_ids_of(service.backend, [[Append(0, request.prompt, raw=True)]])
    has_added_bos = (
        ids
        and not service.vocabulary.token_bytes[ids[0]]
        and not request.prompt.startswith(service.vocabulary.display_text(ids[:1]))
    )
    return ids[1:] if has_added_bos and not request.add_special_tokens else ids
