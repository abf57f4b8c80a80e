"""The routes behind `fw.connect`."""

import math

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from forkwright.protocol import leases
from forkwright.protocol.errors import InputError, NotFoundError, OverloadError
from forkwright.server.service import service_of
from forkwright.server.states.leases import ServerLease
from forkwright.server.wire import EventStream, json_response, read_json


async def _server_info(request: Request) -> Response:
    service = service_of(request)
    return json_response(
        leases.ServerInfo(leases.VERSION, service.limits.max_body_bytes, service.backend.stats())
    )


async def _create_lease(request: Request) -> Response:
    service, active = service_of(request), _active_leases(request)
    seconds, commands = _lease_seconds(request), await _read_commands(request)
    if len(active) >= service.limits.max_queue:
        raise OverloadError(f"The server holds {len(active)} leases, and no more: try again shortly")
    lease = ServerLease(service.backend, seconds)
    active[lease.name] = lease

    def drop() -> None:
        del active[lease.name]
        lease.revoke("The lease's connection was lost")

    lease.execute(commands)
    response = EventStream(lease.events(), drop)
    response.headers["Location"] = f"{leases.ROUTE}/{lease.name}"
    return response


async def _renew_lease(request: Request) -> Response:
    commands = await _read_commands(request)
    if not (lease := _active_leases(request).get(request.path_params["lease"])):
        raise NotFoundError(
            "The server has dropped this client's states: their lease has expired or was lost"
        )
    lease.execute(commands)
    return Response(status_code=204)


def _active_leases(request: Request) -> dict[str, ServerLease]:
    active: dict[str, ServerLease] = request.app.state.leases
    return active


def _lease_seconds(request: Request) -> float:
    try:
        seconds = float(request.query_params.get("seconds", leases.DEFAULT_SECONDS))
    except ValueError:
        seconds = math.nan
    if not leases.MIN_SECONDS <= seconds <= leases.MAX_SECONDS:
        raise InputError(f"A lease lasts from {leases.MIN_SECONDS:g} to {leases.MAX_SECONDS:g} seconds")
    return seconds


async def _read_commands(request: Request) -> list[leases.Command]:
    """Skips the nesting limit, or one program's deep schema would fail all that share its lease."""
    return await read_json(request, list[leases.Command], limit_structure=False)


routes = [
    Route(leases.ROUTE, _server_info, methods=["GET"]),
    Route(leases.ROUTE, _create_lease, methods=["POST"]),
    Route(leases.ROUTE + "/{lease}", _renew_lease, methods=["POST"]),
]
