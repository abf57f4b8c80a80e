"""A request's constraint, from `response_format`, `structured_outputs` or other engines' own fields."""

from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from forkwright.protocol.operations import Choice, Constraint, Ebnf, Regex
from forkwright.server.core.chat import ANY_OBJECT, schema_constraint
from forkwright.server.core.parameters import Body, parse
from forkwright.server.errors import bad_parameter
from forkwright.server.parsing import decode_json

_KINDS = ("json", "regex", "choice", "grammar")
_FIELDS = {f"guided_{kind}": kind for kind in _KINDS} | {"grammar": "grammar", "ebnf": "grammar"}
"""vLLM's older fields, and llama.cpp's and SGLang's for GBNF, each with its kind of constraint."""
_NO_OP_OPTIONS = ("disable_any_whitespace", "disable_additional_properties", "disable_fallback")
"""vLLM's switches for what this server does anyway."""


class NamedSchema(msgspec.Struct):
    schema: dict[str, Any] | bool | None = None


class ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema: dict[str, Any] | None = None
    """llama.cpp's and Fireworks' clients send the schema here, instead of in `json_schema`."""


def constraint_of(body: Body) -> Constraint | None:
    constraints = dict(_constraints(body))
    if len(constraints) > 1:
        first, second, *_ = constraints
        raise bad_parameter(second, f"cannot be used with {first}: a request may have one constraint")
    return next(iter(constraints.values()), None)


def _constraints(body: Body) -> Iterator[tuple[str, Constraint]]:
    if "response_format" in body and (constraint := _from_response_format(body["response_format"])):
        yield "response_format", constraint
    for kind, value in parse(body.get("structured_outputs", {}), Body, "structured_outputs").items():
        if _is_set(kind, value):
            yield (name := f"structured_outputs.{kind:.100}"), _from_kind(kind, value, name)
    for name, kind in _FIELDS.items():
        if _is_set(kind, body.get(name)):
            yield name, _from_kind(kind, body[name], name)


def _is_set(kind: str, value: object) -> bool:
    """vLLM's own classes serialize unused fields as null or false, and forms send them as empty text."""
    if value is None or kind in _NO_OP_OPTIONS:
        return False
    return not (value is False and kind not in _KINDS) and not (value == "" and kind in ("json", "grammar"))


def _from_response_format(value: object) -> Constraint | None:
    if value in ("", [], {}, {"type": None}, {"type": ""}):
        return None
    response_format = parse(
        {"type": value} if isinstance(value, str) else value, ResponseFormat, "response_format"
    )
    schema = response_format.json_schema.schema if response_format.json_schema else response_format.schema
    if response_format.type == "text":
        return None
    if schema is None and response_format.type == "json_schema":
        raise bad_parameter("response_format.json_schema.schema", "is required")
    return ANY_OBJECT if schema is None else schema_constraint(schema)


def _from_kind(kind: str, value: object, name: str) -> Constraint:
    match kind:
        case "json":
            schema = _decode_schema(value, name) if isinstance(value, str) else value
            return schema_constraint(schema if isinstance(schema, bool) else parse(schema, Body, name))
        case "json_object" if value is True:
            return ANY_OBJECT
        case "regex":
            return Regex(parse(value, str, name))
        case "choice":
            return Choice(parse(value, tuple[str, ...], name))
        case "grammar":
            return Ebnf(parse(value, str, name))
    raise bad_parameter(name, "is not supported")


def _decode_schema(text: str, name: str) -> object:
    try:
        return decode_json(text.encode(), object)
    except (msgspec.DecodeError, RecursionError) as error:
        raise bad_parameter(name, f"is not a JSON schema: {error}") from None
