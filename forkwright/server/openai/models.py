"""`/v1/models`."""

from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from forkwright.server.core.parameters import check_model
from forkwright.server.service import Service, service_of
from forkwright.server.wire import json_response


async def list_models(request: Request) -> Response:
    service = service_of(request)
    cards = [_model_card(service, name) for name in (service.model, *service.adapters)]
    return json_response({"object": "list", "data": cards})


async def show_model(request: Request) -> Response:
    service = service_of(request)
    check_model(service, request.path_params["name"])
    return json_response(_model_card(service, request.path_params["name"] or service.model))


def _model_card(service: Service, name: str) -> dict[str, Any]:
    return {
        "id": name,
        "object": "model",
        "created": service.created,
        "owned_by": "forkwright",
        "max_model_len": service.max_context,
    } | ({"parent": service.model} if name in service.adapters else {"fingerprint": service.fingerprint})
