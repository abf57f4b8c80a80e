"""The Starlette application."""

from dataclasses import replace

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response

from forkwright.protocol.errors import Error
from forkwright.server.admission import Admission
from forkwright.server.doorway import Doorway
from forkwright.server.health import Health
from forkwright.server.service import Service
from forkwright.server.taps import TappedBackend
from forkwright.server.wire import error_response


def create_app(service: Service) -> Starlette:
    admission = Admission(service.limits.max_queue)
    app = Starlette(
        routes=[
            Health(service, admission).route,
        ],
        middleware=[Middleware(Doorway, service)],
        exception_handlers=dict.fromkeys((Error, HTTPException, Exception), _answer_error),
    )
    app.state.admission = admission
    app.state.service = replace(service, backend=TappedBackend(service.backend, [admission.admit]))
    return app


async def _answer_error(request: Request, error: Exception) -> Response:
    return error_response(error)
