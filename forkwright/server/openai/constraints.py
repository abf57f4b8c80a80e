"""A request's constraint, from `response_format`, `structured_outputs` or vLLM's older `guided_` names."""

from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from forkwright.protocol.operations import Choice, Constraint, Ebnf, JsonSchema, Regex
from forkwright.server.errors import bad_parameter
from forkwright.server.openai.parameters import Body, parse

ANY_OBJECT = JsonSchema({"type": "object"})
_KINDS = ("json", "regex", "choice", "grammar")


class NamedSchema(msgspec.Struct):
    schema: dict[str, Any] | bool


class ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema: dict[str, Any] | None = None
    """Where llama.cpp's and Fireworks' clients put it."""


def constraint_of(body: Body) -> Constraint | None:
    asked = dict(_constraints(body))
    if len(asked) > 1:
        first, second, *_ = asked
        raise bad_parameter(second, f"cannot be used with {first}: a request may have one constraint")
    return next(iter(asked.values()), None)


def _constraints(body: Body) -> Iterator[tuple[str, Constraint]]:
    if "response_format" in body and (constraint := _of_format(body["response_format"])):
        yield "response_format", constraint
    for kind, value in parse(body.get("structured_outputs", {}), Body, "structured_outputs").items():
        # vLLM's own classes write out every field, with those not in use null or false.
        if value is not None and (value is not False or kind in _KINDS):
            yield (name := f"structured_outputs.{kind:.100}"), _of_kind(kind, value, name)
    for kind in _KINDS:
        if (name := f"guided_{kind}") in body:
            yield name, _of_kind(kind, body[name], name)


def _of_format(value: object) -> Constraint | None:
    form = parse(value, ResponseFormat, "response_format")
    schema = form.json_schema.schema if form.json_schema else form.schema
    if form.type == "text":
        return None
    if schema is None and form.type == "json_schema":
        raise bad_parameter("response_format.json_schema", "is required")
    return ANY_OBJECT if schema is None else _of_schema(schema)


def _of_schema(schema: dict[str, Any] | bool) -> Constraint:
    """pydantic leaves objects open, where a small model invents properties until its tokens run out."""
    return JsonSchema(schema, declared_only=True)


def _of_kind(kind: str, value: object, name: str) -> Constraint:
    match kind:
        case "json":
            schema = _decoded(value, name) if isinstance(value, str) else value
            return _of_schema(schema if isinstance(schema, bool) else parse(schema, Body, name))
        case "json_object" if value is True:
            return ANY_OBJECT
        case "regex":
            return Regex(parse(value, str, name))
        case "choice":
            return Choice(parse(value, tuple[str, ...], name))
        case "grammar":
            return Ebnf(parse(value, str, name))
    raise bad_parameter(name, "is not supported")


def _decoded(text: str, name: str) -> object:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise bad_parameter(name, f"is not a JSON schema: {error}") from None
