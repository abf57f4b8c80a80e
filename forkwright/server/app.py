"""The Starlette application."""

from dataclasses import replace

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response

from forkwright.protocol.errors import Error
from forkwright.server import openai, programs
from forkwright.server.health import Health
from forkwright.server.middleware.admission import Admission
from forkwright.server.middleware.limits import Doorway
from forkwright.server.service import Service
from forkwright.server.states import routes as states
from forkwright.server.telemetry.metrics import Metrics
from forkwright.server.telemetry.middleware import RequestObserver, TelemetryMiddleware
from forkwright.server.telemetry.observers import ObservedBackend
from forkwright.server.wire import error_response


def create_app(service: Service) -> Starlette:
    admission = Admission(service.limits.max_queue)
    metrics = Metrics(service.backend, service.collectors)
    observers: list[RequestObserver] = [metrics]
    if service.otlp_endpoint:
        from forkwright.server.telemetry.tracing import Tracing  # It needs the telemetry extra.

        observers.append(Tracing(service.otlp_endpoint, service.model))
    app = Starlette(
        routes=[
            *openai.routes,
            Health(service, admission).route,
            *programs.routes,
            *states.routes,
            metrics.route,
        ],
        middleware=[Middleware(TelemetryMiddleware, observers), Middleware(Doorway, service)],
        exception_handlers=dict.fromkeys((Error, HTTPException, Exception), _answer_error),
    )
    app.state.admission = admission
    app.state.leases = {}
    backend = ObservedBackend(service.backend, [admission.admit, *(observer.tap for observer in observers)])
    app.state.service = replace(service, backend=backend)
    return app


async def _answer_error(request: Request, error: Exception) -> Response:
    return error_response(error)
