"""`/v1/embeddings`."""

from contextlib import closing
from typing import Annotated, Any, Literal

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from forkwright.protocol.events import Embeddings
from forkwright.protocol.operations import MAX_EMBEDDED_TEXTS, Embed, SessionOptions
from forkwright.server.core.parameters import Body, check_model, parse
from forkwright.server.core.session import AsyncSession
from forkwright.server.errors import bad_parameter
from forkwright.server.service import service_of
from forkwright.server.wire import json_response, read_json


class _Parameters(msgspec.Struct):
    input: str | Annotated[list[Any], msgspec.Meta(min_length=1, max_length=MAX_EMBEDDED_TEXTS)]
    model: str = ""
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    truncate_prompt_tokens: Literal[-1] | None = None
    """vLLM's way to ask that a long text is cut at the model's limit."""


async def embeddings(request: Request) -> Response:
    service, body = service_of(request), await read_json(request, Body)
    given = parse({name: value for name, value in body.items() if value is not None}, _Parameters)
    check_model(service, given.model, service.embedding_model)
    texts = (given.input,) if isinstance(given.input, str) else tuple(given.input)
    if not all(isinstance(text, str) for text in texts):
        raise bad_parameter("input", "must be text: token ids belong to another model's vocabulary")
    operation = Embed(0, 0, texts, truncate=bool(given.truncate_prompt_tokens))
    with closing(AsyncSession(service.backend, SessionOptions(), [operation])) as session:
        _, outcome = await session.outcome(Embeddings)
    vectors, tokens = [memoryview(vector).cast("f") for vector in outcome.vectors], outcome.tokens
    if given.dimensions not in (None, len(vectors[0])):
        raise bad_parameter("dimensions", f"can only be {len(vectors[0])} with this model")
    encode = bytes if given.encoding_format == "base64" else list  # JSON carries bytes as base64.
    data = [{"object": "embedding", "index": at, "embedding": encode(one)} for at, one in enumerate(vectors)]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return json_response({"object": "list", "data": data, "model": service.embedding_model, "usage": usage})
