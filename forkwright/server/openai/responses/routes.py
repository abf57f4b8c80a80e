"""`/v1/responses`."""

from contextlib import ExitStack

from starlette.requests import Request
from starlette.responses import Response

from forkwright.server.core.parameters import CommonParameters, NoOpValues, parse, read_body
from forkwright.server.core.session import AsyncSession
from forkwright.server.errors import bad_parameter
from forkwright.server.openai.responses.request import ResponsesRequest
from forkwright.server.openai.responses.response import RunningResponse
from forkwright.server.openai.responses.store import ResponseStore
from forkwright.server.service import service_of
from forkwright.server.wire import EventStream, json_response

_UNSUPPORTED: NoOpValues = {
    "background": (False,),
    "conversation": (),
    "prompt": (),
    "n": (1,),
    "beam_width": (),
    "response_format": (),
    "structured_outputs": (),
}


async def create_response(request: Request) -> Response:
    service, store, body = service_of(request), _store_of(request), await read_body(request, _UNSUPPORTED)
    given, parameters = parse(body, ResponsesRequest), parse(body, CommonParameters)
    tools, sampling = given.toolset(), given.sampling(body)
    chat = given.chat(body, tools, store)
    generate = chat.generate(sampling, given.constraint())
    display_bytes = service.vocabulary.display_bytes if sampling.logprobs else None
    with ExitStack() as stack:
        session = AsyncSession(service.backend, parameters.session_options(service), chat.edits())
        stack.callback(session.close)
        response = RunningResponse(session, given, tools, generate, store, display_bytes)
        await response.start()
        if not parameters.stream:
            return json_response(await response.whole())
        await session.started()
        return EventStream(response.stream(), stack.pop_all().close, response.encode_error)


async def stored_response(request: Request) -> Response:
    store, id = _store_of(request), f"resp_{request.path_params['key']}"
    if request.method == "DELETE":
        store.delete(id)
        return json_response({"id": id, "object": "response", "deleted": True})
    if request.query_params.get("stream", "false").lower() != "false":
        raise bad_parameter("stream", "is not supported for a stored response")
    return Response(store.response(id), media_type="application/json")


def _store_of(request: Request) -> ResponseStore:
    store: ResponseStore = request.app.state.responses
    return store
