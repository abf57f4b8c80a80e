"""Patterns for types that pydantic describes as any string, but parses only from a specific format."""

import re
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

_DIGITS = "(0|[1-9][0-9]{0,14})"
_UNSIGNED = rf"{_DIGITS}(\.[0-9]{{1,15}})?"
_KEY_PATTERNS = {"int": "0|-?[1-9][0-9]{0,17}", "float": f"-?{_UNSIGNED}", "bool": "true|false"}
_AFTER_SCHEME = r"://([A-Za-z0-9]+(-[A-Za-z0-9]+)*\.)*[A-Za-z]+(:[1-9][0-9]{0,3})?([/?#].*)?"

_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_LEAP_YEAR = "[1-9][0-9](0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00"
_DATE = f"([1-9][0-9]{{3}}-({_DAY})|({_LEAP_YEAR})-02-29)"
_LOCAL_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,6})?"

_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"

# Keyed by pydantic's format name. Durations have few digits, because larger ones overflow `timedelta`.
_FORMAT_PATTERNS = {
    "duration": "P([0-9]{1,5}[YMWD]){0,3}(T([0-9]{1,5}[HMS]){1,3})?",
    "fraction": f"-?{_DIGITS}(/[1-9][0-9]{{0,14}})?",
    "ipv4interface": rf"{_OCTET}(\.{_OCTET}){{3}}/(3[0-2]|[12]?[0-9])",
}


class TightSchemas(GenerateJsonSchema):
    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        """Most of these types supply their own schema, so they are recognized by its `format`."""
        return _tightened(super().generate_inner(schema))

    def complex_schema(self, schema: core_schema.ComplexSchema) -> JsonSchemaValue:
        return super().complex_schema(schema) | _matching(f"-?{_UNSIGNED}(j|[+-]{_UNSIGNED}j)?")

    def datetime_schema(self, schema: core_schema.DatetimeSchema) -> JsonSchemaValue:
        if schema.get("tz_constraint") == "naive":  # The date-time format requires an offset.
            return {"type": "string"} | _matching(f"{_DATE}T{_LOCAL_TIME}")
        return super().datetime_schema(schema)

    def decimal_schema(self, schema: core_schema.DecimalSchema) -> JsonSchemaValue:
        described = super().decimal_schema(schema)
        return next((one for one in described.get("anyOf", ()) if one["type"] == "number"), described)

    def dict_schema(self, schema: core_schema.DictSchema) -> JsonSchemaValue:
        pattern = _KEY_PATTERNS.get(schema.get("keys_schema", {}).get("type", ""))
        return super().dict_schema(schema) | ({"propertyNames": _matching(pattern)} if pattern else {})

    def url_schema(self, schema: core_schema.UrlSchema) -> JsonSchemaValue:
        described = super().url_schema(schema)
        if "http" in (schemes := schema.get("allowed_schemes") or []):
            described |= _matching(f"({'|'.join(map(re.escape, schemes))}){_AFTER_SCHEME}")
        return described


def _tightened(described: JsonSchemaValue) -> JsonSchemaValue:
    match described:
        case {"anyOf": list(options)}:
            return described | {"anyOf": [_tightened(option) for option in options]}
        case {"format": "ipvanyaddress"}:
            return described | {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]}
        case {"format": str(name)} if name in _FORMAT_PATTERNS:
            return _matching(_FORMAT_PATTERNS[name]) | described
    return described


def _matching(pattern: str) -> JsonSchemaValue:
    return {"pattern": f"^({pattern})$"}
