"""Maps exceptions to HTTP statuses, and to error bodies in OpenAI's format or Anthropic's."""

from http import HTTPStatus
from typing import Any

from starlette.exceptions import HTTPException

from forkwright.protocol import errors
from forkwright.protocol.errors import Failure, InputError

# The most specific first.
_STATUSES: tuple[tuple[type[BaseException], int, str | None], ...] = (
    (errors.AuthenticationError, 401, "invalid_api_key"),
    (errors.NotFoundError, 404, "not_found"),
    (errors.TooLargeError, 413, "request_too_large"),
    (errors.ContextLengthError, 400, "context_length_exceeded"),
    (errors.GrammarError, 400, "invalid_constraint"),
    (errors.ConstraintError, 422, "constraint_not_met"),
    (errors.OverloadError, 429, "queue_full"),
    (errors.CancelledError, 503, "unavailable"),
    (errors.UnreachableError, 503, "unavailable"),
    (errors.DeadlineError, 504, "deadline_exceeded"),
    (errors.EngineError, 500, None),
    (errors.ModelError, 500, None),
    (errors.Error, 400, None),
    (BaseException, 500, None),
)
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
    504: "timeout_error",
}


def status_and_body(error: BaseException) -> tuple[int, dict[str, Any]]:
    """The body's `error` also decodes as a `Failure`, so that `fw.connect` can raise the same exception."""
    if isinstance(error, HTTPException):
        status, code = error.status_code, HTTPStatus(error.status_code).name.lower()
        return status, _body(Failure.of(InputError(error.detail)), status, code)
    status, known_code = next(row[1:] for row in _STATUSES if isinstance(error, row[0]))
    return status, _body(Failure.of(error), status, known_code)


def is_anthropic(path: str) -> bool:
    return path.rstrip("/").removesuffix("/count_tokens").endswith("/messages")


def anthropic_status_and_body(error: BaseException) -> tuple[int, dict[str, Any]]:
    status, body = status_and_body(error)
    kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    details = {"details": vars(error)["details"]} if "details" in vars(error) else {}
    return status, {"type": "error", "error": {"type": kind, "message": body["error"]["message"], **details}}


def bad_parameter(name: str, problem: str) -> InputError:
    error = InputError(f"{name} {problem}")
    vars(error)["param"] = name
    return error


def _body(failure: Failure, status: int, code: str | None) -> dict[str, Any]:
    return {
        "error": {
            # A program's exception may quote a lone surrogate, which UTF-8 cannot encode.
            "message": failure.message.encode(errors="backslashreplace").decode(),
            "type": _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error"),
            "param": failure.attributes.get("param"),
            "code": failure.attributes.get("code", code),
            "kind": failure.kind,
            "attributes": failure.attributes,
        }
    }
