"""`/v1/models`."""

from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from forkwright.protocol.errors import NotFoundError
from forkwright.server.service import Service, service_of
from forkwright.server.wire import json_response


async def list_models(request: Request) -> Response:
    return json_response({"object": "list", "data": [_card(service_of(request))]})


async def show_model(request: Request) -> Response:
    service = service_of(request)
    check_model(service, request.path_params["name"])
    return json_response(_card(service))


def check_model(service: Service, name: object) -> None:
    """A request that names no model gets the one that is served."""
    if name and name != service.model:
        error = NotFoundError(f"The model {name!r:.100} does not exist: this server has {service.model!r}")
        vars(error).update(param="model", code="model_not_found")
        raise error


def _card(service: Service) -> dict[str, Any]:
    return {
        "id": service.model,
        "object": "model",
        "created": service.created,
        "owned_by": "forkwright",
        "max_model_len": service.max_context,
    }
