"""Records each HTTP request's route and status, for metrics and spans."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Protocol

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from forkwright.server.telemetry.observers import SessionObserver

CLIENT_CLOSED_REQUEST = 499
"""nginx's status for a request whose client disconnected before the response."""


@dataclass
class RequestSummary:
    scope: Scope
    status: int = CLIENT_CLOSED_REQUEST

    @property
    def route(self) -> str:
        """The route's pattern. Using the path would let clients create any number of label values."""
        return getattr(self.scope.get("route"), "path", "")


class RequestObserver(Protocol):
    def observe_request(self, request: RequestSummary) -> AbstractContextManager[None]:
        """A context that surrounds the handling of a request. `request` is complete when it exits."""

    def observe_session(self) -> SessionObserver: ...


class TelemetryMiddleware:
    def __init__(self, app: ASGIApp, observers: Sequence[RequestObserver]) -> None:
        self._app = app
        self._observers = observers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = RequestSummary(scope)

        async def record_status(message: Message) -> None:
            request.status = message.get("status", request.status)
            await send(message)

        with ExitStack() as stack:
            for observer in self._observers if scope["type"] == "http" else ():
                stack.enter_context(observer.observe_request(request))
            try:
                await self._app(scope, receive, record_status)
            except Exception:
                request.status = 500
                raise
