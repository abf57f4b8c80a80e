"""Programs over HTTP: those that the server loaded, run by name, and compiled ones sent in a request."""

import asyncio
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from forkwright.programs.images import without_paths
from forkwright.programs.session.threads import in_thread
from forkwright.protocol.errors import InputError, NotFoundError
from forkwright.server.programs.compiled import bind_compiled
from forkwright.server.programs.openapi import document
from forkwright.server.programs.responses import as_server_error, respond
from forkwright.server.service import service_of
from forkwright.server.wire import json_response, read_json


async def _list(request: Request) -> Response:
    entries = [
        {
            "name": name,
            "description": interface.description,
            "arguments": interface.arguments_schema,
            "result": interface.result_schema,
        }
        for name, interface in service_of(request).programs.items()
    ]
    return json_response({"object": "list", "data": entries})


async def _run_named(request: Request) -> Response:
    service, name = service_of(request), request.path_params["name"]
    if name not in service.programs:
        known = ", ".join(service.programs) or "none: start it with --programs FILE.py"
        raise NotFoundError(f"No program is named {name!r:.80}; this server has {known}")
    body = await _read_body(request)
    with as_server_error(), without_paths():  # Binding runs the program's validators and default factories.
        call = await in_thread(partial(service.programs[name].bind, body.pop("args", {})))
    return await respond(service.backend, call, body)


async def _run_compiled(request: Request) -> Response:
    service, body = service_of(request), await _read_body(request)
    if "program" not in body:
        raise InputError('The body needs "program", from program.compile(); or post to /v1/programs/NAME')
    program, arguments = body.pop("program"), body.pop("args", {})
    call = await asyncio.to_thread(bind_compiled, program, arguments, service.limits.max_fan_out)
    return await respond(service.backend, call, body)


async def _openapi(request: Request) -> Response:
    return json_response(document(service_of(request)))


async def _read_body(request: Request) -> dict[str, Any]:
    given = await read_json(request, dict[str, Any]) if await request.body() else {}
    return {key: value for key, value in given.items() if value is not None}


routes = [
    Route("/v1/programs", _list, methods=["GET"]),
    Route("/v1/programs", _run_compiled, methods=["POST"]),
    Route("/v1/programs/{name}", _run_named, methods=["POST"]),
    Route("/openapi.json", _openapi, methods=["GET"]),
]
