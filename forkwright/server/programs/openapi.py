"""The OpenAPI document of the program routes, with a path for each named program."""

from importlib.metadata import version
from typing import Any

import msgspec

from forkwright.programs.schemas.data import hoist_definitions
from forkwright.protocol.events import Usage
from forkwright.protocol.sampling import Sampling
from forkwright.server.service import Service

_Json = dict[str, Any]

_REF_PREFIX = "#/components/schemas/"
_TEXT = {"type": "string"}
_OPTIONS = {
    "stream": {"type": "boolean", "default": False, "description": "Answer with server-sent events."},
    "trace": {"type": "boolean", "default": False, "description": "Add the run's trace, as HTML."},
    "timeout": {"type": "number", "exclusiveMinimum": 0, "description": "In seconds."},
    "stop": {"anyOf": [_TEXT, {"type": "array", "items": _TEXT}]},
    "adapter": _TEXT,
    "cache_salt": _TEXT,
    "priority": {"type": "integer"},
}


def document(service: Service) -> _Json:
    schemas: _Json = {}
    builder = _OperationBuilder(schemas)
    paths: _Json = {
        f"/v1/programs/{name}": {
            "post": builder.operation(
                name,
                interface.description,
                {"args": hoist_definitions(interface.arguments_schema, schemas, _REF_PREFIX)},
                ["args"] if interface.arguments_schema["required"] else [],
                hoist_definitions(interface.result_schema, schemas, _REF_PREFIX),
            )
        }
        for name, interface in service.programs.items()
    }
    inputs = {"program": {"type": "object"}, "args": {"type": "object"}}
    paths["/v1/programs"] = {
        "get": {
            "operationId": "programs.list",
            "responses": {"200": {"description": "The programs, with their schemas.", **_json_content({})}},
        },
        "post": builder.operation(
            "programs.run", "Run what `program.compile()` made.", inputs, ["program"], {}
        ),
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": f"Programs on {service.model}", "version": version("forkwright")},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        "security": [{"key": []}] if service.api_key else [],
    }


class _OperationBuilder:
    """Builds each program's OpenAPI operation, from schemas for options and usage that all share."""

    def __init__(self, schemas: _Json) -> None:
        self._usage = hoist_definitions(msgspec.json.schema(Usage), schemas, _REF_PREFIX)
        self._options = msgspec.json.schema(Sampling)["$defs"]["Sampling"]["properties"] | _OPTIONS

    def operation(
        self, name: str, description: str, inputs: _Json, required: list[str], result: _Json
    ) -> _Json:
        request = {"type": "object", "properties": inputs | self._options, "required": required}
        response = _json_content(
            _object_schema(value=result, variables={"type": "object"}, usage=self._usage)
        )
        response["content"]["text/event-stream"] = {"schema": _TEXT}
        return {
            "operationId": name,
            "description": description,
            "requestBody": {"required": bool(required), **_json_content(request)},
            "responses": {
                "200": {"description": "The result, or with `stream` the events that end in it.", **response},
                "default": {
                    "description": "An error.",
                    **_json_content(_object_schema(error=_object_schema(message=_TEXT, type=_TEXT))),
                },
            },
        }


def _object_schema(**properties: _Json) -> _Json:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _json_content(schema: _Json) -> _Json:
    return {"content": {"application/json": {"schema": schema}}}
