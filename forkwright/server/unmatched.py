"""The errors for requests that match no route."""

import re

from starlette.exceptions import HTTPException
from starlette.requests import Request

from forkwright.server.errors import is_anthropic

_OPENAI_RULE = "A client's base URL must end in /v1, once"


def explain_unmatched(request: Request) -> HTTPException:
    """A 405 if the path has a route for other methods, and otherwise a 404."""
    path, method = request.scope["path"], request.method[:20]
    if methods := ", ".join(_methods_of(request, path)):
        message = f"The method {method} is not allowed on {path[:200]!r}: use {methods}"
        return HTTPException(405, message, {"Allow": methods})
    return HTTPException(404, f"There is no route {method} {path[:200]!r}{_hint(request, path[:200])}")


def _hint(request: Request, path: str) -> str:
    """Suggests the route that a client with a wrong base URL meant."""
    bare = re.sub(r"^(/v1)+(?=/)", "", re.sub("/+", "/", path))
    if _methods_of(request, f"/v1{bare}"):
        rule = "An Anthropic client's base URL has no /v1" if is_anthropic(bare) else _OPENAI_RULE
        return f". Did you mean {'/v1' + bare!r}? {rule}"
    return f". Did you mean {bare!r}?" if _methods_of(request, bare) else ""


def _methods_of(request: Request, path: str) -> list[str]:
    routes = [route for route in request.app.routes if route.path_regex.match(path)]
    return sorted({method for route in routes for method in route.methods})
