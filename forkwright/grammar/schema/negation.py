"""Negates a schema's non-combinator keywords, for `not`, `oneOf` and `if`."""

from collections.abc import Callable, Iterator
from typing import Any

from forkwright.grammar.schema.alternatives import KINDS, NUMBERS, Alternative, Implied, kind_of, kinds_named
from forkwright.grammar.schema.document import Keywords, Schema
from forkwright.grammar.schema.validation import FORMATS

STRING, ARRAY, OBJECT = frozenset({"string"}), frozenset({"array"}), frozenset({"object"})

_OPPOSITE_BOUND = {
    "minimum": "exclusiveMaximum",
    "maximum": "exclusiveMinimum",
    "exclusiveMinimum": "maximum",
    "exclusiveMaximum": "minimum",
}
_COUNTED = {"Length": STRING, "Items": ARRAY, "Properties": OBJECT}
_INEXPRESSIBLE = {
    "const": KINDS,
    "multipleOf": NUMBERS,
    **dict.fromkeys(("pattern", "format"), STRING),
    **dict.fromkeys(("items", "contains", "uniqueItems", "unevaluatedItems"), ARRAY),
    **dict.fromkeys(("patternProperties", "additionalProperties", "propertyNames"), OBJECT),
    "unevaluatedProperties": OBJECT,
}


def implied(kinds: frozenset[str], **keywords: Any) -> Alternative:
    return Alternative(kinds, (Implied(keywords),))


def lacking(name: str) -> Alternative:
    return implied(OBJECT, properties={name: False})


def negate_keywords(schema: Keywords, negate: Callable[[Schema], Schema]) -> Iterator[Alternative]:
    """Alternatives that together cover every value that violates one of the non-combinator keywords."""
    for keyword, value in schema.items():
        if keyword == "type":
            yield Alternative(KINDS - kinds_named(value))
        elif keyword == "enum":
            yield Alternative(inexact=frozenset(map(kind_of, value)))
        elif keyword in _OPPOSITE_BOUND:
            yield implied(NUMBERS, **{_OPPOSITE_BOUND[keyword]: value})
        elif (counted := keyword[3:]) in _COUNTED:
            opposite = (
                {f"max{counted}": value - 1} if keyword.startswith("min") else {f"min{counted}": value + 1}
            )
            yield implied(_COUNTED[counted], **opposite)
        elif keyword in _INEXPRESSIBLE and not _always_holds(keyword, value):
            yield Alternative(_INEXPRESSIBLE[keyword], inexact=KINDS)
    yield from _negate_members(schema, negate)


def _negate_members(schema: Keywords, negate: Callable[[Schema], Schema]) -> Iterator[Alternative]:
    yield from map(lacking, schema.get("required", ()))
    for name, child in schema.get("properties", {}).items():
        yield implied(OBJECT, required=[name], properties={name: negate(child)})
    for name, needs in schema.get("dependentRequired", {}).items():
        yield from (implied(OBJECT, required=[name], properties={needed: False}) for needed in needs)
    for index, child in enumerate(schema.get("prefixItems", ())):
        yield implied(ARRAY, minItems=index + 1, prefixItems=[*[True] * index, negate(child)])


def _always_holds(keyword: str, value: Any) -> bool:
    if keyword == "format":
        return value not in FORMATS.checkers
    if keyword == "uniqueItems":
        return not value
    return keyword not in ("const", "contains") and (value is True or value == {})
