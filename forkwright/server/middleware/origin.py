"""Keeps web pages from using the server, unless their origin is allowed.

A browser sends a `text/plain` POST to any address without a CORS preflight, so the server itself must check
the `Origin` header. Other clients send none, and are not affected.
"""

import re
from collections.abc import Collection
from ipaddress import ip_address

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from forkwright.protocol.errors import InputError
from forkwright.server.middleware.auth import has_api_key
from forkwright.server.middleware.upload import Upload

_ORIGIN = re.compile(
    r"(?P<scheme>[a-z][a-z0-9+.-]*)://(?P<host>[a-z0-9_.-]+|\[[0-9a-f:]+\])(?::(?P<port>[0-9]{1,5}))?"
)
_DEFAULT_PORTS = {"http": 80, "https": 443}
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "[::1]")


def normalize_origin(text: str) -> str:
    """A value of `--allow-origin` as browsers write it: in lower case, with no slash or default port."""
    if text == "*":
        return text
    found = _ORIGIN.fullmatch(text.lower().removesuffix("/"))
    if not found or int(found["port"] or 0) > 65535:
        raise InputError(
            f"--allow-origin takes * or SCHEME://HOST[:PORT], such as http://localhost:3000, not {text!r}"
        )
    scheme, host, port = found.groups()
    has_port = port and int(port) != _DEFAULT_PORTS.get(scheme)
    return f"{scheme}://{host}:{int(port)}" if has_port else f"{scheme}://{host}"


class OriginMiddleware:
    """Responds 403 to requests from other origins, and adds CORS headers for the `allowed` ones."""

    def __init__(self, app: ASGIApp, allowed: Collection[str], api_key: str | None) -> None:
        self._app = app
        self._api_key = api_key
        self._cors = CORSMiddleware(
            app,
            allow_origins=allowed,
            allow_methods=["*"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["Location", "Retry-After", "WWW-Authenticate"],
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        origin = Headers(scope=scope).get("origin") if scope["type"] == "http" else None
        if origin and self._cors.is_allowed_origin(origin):
            await self._cors(scope, receive, send)
        elif not origin or self._is_own(origin, scope) or has_api_key(scope, self._api_key):
            await self._app(scope, receive, send)
        else:
            problem = f"Requests from the origin {origin[:200]!r} are refused"
            error = HTTPException(403, f"{problem}: start the server with --allow-origin to allow it")
            await Upload(scope, receive).reject(error, send)

    def _is_own(self, origin: str, scope: Scope) -> bool:
        """Whether the page came from this server.

        It is not enough that `Origin` agrees with `Host`: a site can point its own name at this server after
        its page has loaded (DNS rebinding). That is harmless only if the server has an API key.
        """
        if not (found := _ORIGIN.fullmatch(origin)):
            return False
        is_same_host = origin.partition("://")[2] == Headers(scope=scope).get("host", "").lower()
        if self._api_key and is_same_host:
            return True
        if found["scheme"] != "http":
            return False
        if is_same_host:
            return found["host"] == "localhost" or _is_ip_address(found["host"])
        address, port = scope.get("server") or (None, None)
        is_local = address in ("127.0.0.1", "::1") and found["host"] in _LOOPBACK_HOSTS
        return is_local and int(found["port"] or _DEFAULT_PORTS["http"]) == port


def _is_ip_address(host: str) -> bool:
    try:
        ip_address(host.strip("[]"))
    except ValueError:
        return False
    return True
