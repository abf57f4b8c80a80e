"""Serves the playground, whose pages use only the public routes."""

from functools import partial
from importlib.resources import files
from pathlib import PurePath

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "frame-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"
)
_TRACE_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'self'"
"""A trace has inline styles. So it is shown in a page of its own, which may have no scripts."""


def routes() -> list[Route]:
    """A route for each file, so that no request names a path."""
    pages = [
        page
        for page in files(__name__).joinpath("static").iterdir()
        if PurePath(page.name).suffix in _MEDIA_TYPES
    ]
    return [
        Route(
            "/" if page.name == "index.html" else f"/playground/{page.name}",
            partial(_send, page.name, page.read_bytes()),
        )
        for page in pages
    ]


async def _send(name: str, content: bytes, request: Request) -> Response:
    headers = {
        "Content-Security-Policy": _TRACE_POLICY if name == "trace.html" else _POLICY,
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "no-cache",
    }
    return Response(content, headers=headers, media_type=_MEDIA_TYPES[PurePath(name).suffix])
