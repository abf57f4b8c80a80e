"""Authentication by API key."""

import secrets
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from forkwright.protocol.errors import AuthenticationError
from forkwright.server.middleware.upload import Upload


class AuthMiddleware:
    """If the server has an API key, responds 401 to requests without it, except on `open_paths`."""

    def __init__(self, app: ASGIApp, api_key: str | None, open_paths: Collection[str]) -> None:
        self._app = app
        self._open_paths = open_paths
        self._api_key = api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or self._is_allowed(scope):
            await self._app(scope, receive, send)
        else:
            error = AuthenticationError(
                "This server needs its API key, as 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
            )
            await Upload(scope, receive).reject(error, send)

    def _is_allowed(self, scope: Scope) -> bool:
        return not self._api_key or scope["path"] in self._open_paths or has_api_key(scope, self._api_key)


def has_api_key(scope: Scope, api_key: str | None) -> bool:
    """Whether the server has a key, and the request carries it."""
    if not api_key:
        return False
    headers = Headers(scope=scope)
    scheme, _, token = headers.get("authorization", "").partition(" ")
    keys = [headers.get("x-api-key", ""), token if scheme.lower() == "bearer" else ""]
    return any(secrets.compare_digest(key.encode("latin-1"), api_key.encode()) for key in keys)
