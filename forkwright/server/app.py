"""The Starlette application."""

from dataclasses import replace

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.errors import ServerErrorMiddleware
from starlette.requests import Request
from starlette.responses import Response

from forkwright.protocol.errors import Error
from forkwright.server import anthropic, openai, playground, programs
from forkwright.server.health import HealthCheck
from forkwright.server.middleware.admission import AdmissionControl
from forkwright.server.middleware.auth import AuthMiddleware
from forkwright.server.middleware.body_limit import BodyLimitMiddleware
from forkwright.server.middleware.disconnect import DisconnectMiddleware
from forkwright.server.middleware.origin import OriginMiddleware
from forkwright.server.openai.responses.store import ResponseStore
from forkwright.server.service import Service
from forkwright.server.states import routes as states
from forkwright.server.telemetry.metrics import Metrics
from forkwright.server.telemetry.middleware import RequestObserver, TelemetryMiddleware
from forkwright.server.telemetry.observers import ObservedBackend
from forkwright.server.unmatched import explain_unmatched
from forkwright.server.wire import error_response


def create_app(service: Service) -> Starlette:
    admission = AdmissionControl(service.limits.max_queue)
    metrics = Metrics(service.backend, service.collectors)
    observers: list[RequestObserver] = [metrics]
    if service.otlp_endpoint:
        from forkwright.server.telemetry.tracing import Tracing  # It needs the telemetry extra.

        observers.append(Tracing(service.otlp_endpoint, service.model))
    pages = playground.routes() if service.has_playground else []
    app = Starlette(
        routes=[
            *openai.routes,
            *anthropic.routes,
            HealthCheck(service, admission).route,
            *programs.routes,
            *states.routes,
            metrics.route,
            *pages,
        ],
        middleware=[
            Middleware(TelemetryMiddleware, observers),
            Middleware(OriginMiddleware, service.allowed_origins, service.api_key),
            # Starlette's own is the outermost, so its 500 would lack the CORS headers.
            Middleware(ServerErrorMiddleware, _handle_error),
            Middleware(AuthMiddleware, service.api_key, {"/health", *(page.path for page in pages)}),
            Middleware(BodyLimitMiddleware, service.limits.max_body_bytes),
            Middleware(DisconnectMiddleware),
        ],
        exception_handlers={
            Error: _handle_error,
            HTTPException: _handle_error,
            404: _handle_unmatched,
            405: _handle_unmatched,
        },
    )
    app.state.admission = admission
    app.state.leases = {}
    app.state.responses = ResponseStore(service.limits.max_stored_bytes)
    backend = ObservedBackend(
        service.backend, [admission.admit, *(observer.observe_session for observer in observers)]
    )
    app.state.service = replace(service, backend=backend)
    return app


async def _handle_error(request: Request, error: Exception) -> Response:
    return error_response(error, request.scope)


async def _handle_unmatched(request: Request, error: Exception) -> Response:
    return error_response(explain_unmatched(request), request.scope)
