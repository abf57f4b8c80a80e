"""`/health`: checks that the engine accepts sessions and makes progress, not only that HTTP is up."""

import time

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from forkwright.protocol.backend import Backend
from forkwright.protocol.errors import Error
from forkwright.protocol.operations import SessionOptions
from forkwright.server.middleware.admission import AdmissionControl
from forkwright.server.service import Service
from forkwright.server.wire import json_response


class HealthCheck:
    def __init__(self, service: Service, admission: AdmissionControl) -> None:
        self.route = Route("/health", self._respond)
        self._monitor = EngineMonitor(service.backend, service.limits.stall_seconds)
        self._admission = admission

    async def _respond(self, request: Request) -> Response:
        status = "draining" if self._admission.is_draining else self._monitor.status()
        return json_response({"status": status}, 200 if status == "ok" else 503)


class EngineMonitor:
    """Detects an engine that has stopped, or that has work but finishes no step between probes."""

    def __init__(self, backend: Backend, stall_seconds: float) -> None:
        self._backend = backend
        self._stall_seconds = stall_seconds
        self._busy_at_step: int | None = None
        self._since = 0.0

    def status(self) -> str:
        try:
            self._backend.open(SessionOptions(), lambda event: None).close()
        except Error:
            return "stopped"
        return "stalled" if self._seconds_without_progress() > self._stall_seconds else "ok"

    def _seconds_without_progress(self) -> float:
        stats = self._backend.stats()
        step = stats.steps if stats.running or stats.waiting else None
        if step is None or step != self._busy_at_step:
            self._busy_at_step, self._since = step, time.monotonic()
            return 0
        return time.monotonic() - self._since
