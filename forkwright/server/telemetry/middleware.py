"""Notes how each HTTP request was answered, for metrics and spans."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Protocol

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from forkwright.server.telemetry.observers import SessionObserver

CLIENT_LEFT = 499
"""nginx's status for a request whose client went before the answer."""


@dataclass
class RequestSummary:
    scope: Scope
    status: int = CLIENT_LEFT

    @property
    def route(self) -> str:
        """The pattern and not the path, of which clients could make up any number."""
        return getattr(self.scope.get("route"), "path", "")


class RequestObserver(Protocol):
    def watch(self, visit: RequestSummary) -> AbstractContextManager[None]:
        """Entered before a request is served, and left once its `RequestSummary` is filled in."""

    def tap(self) -> SessionObserver: ...


class TelemetryMiddleware:
    def __init__(self, app: ASGIApp, observers: Sequence[RequestObserver]) -> None:
        self._app = app
        self._observers = observers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        visit = RequestSummary(scope)

        async def note_status(message: Message) -> None:
            visit.status = message.get("status", visit.status)
            await send(message)

        with ExitStack() as stack:
            for observer in self._observers if scope["type"] == "http" else ():
                stack.enter_context(observer.watch(visit))
            try:
                await self._app(scope, receive, note_status)
            except Exception:
                visit.status = 500
                raise
