"""The values of a running compiled program. They are copied as data, and never evaluated."""

import json
from collections.abc import Iterator
from typing import Any

from forkwright.protocol import compiled
from forkwright.protocol.errors import InputError

MAX_CHARACTERS = 2**24
"""The limit on all text that one run builds. Repeated references could otherwise exhaust memory."""
MAX_VISITS = 10**6

_JSON_TYPES = {dict: ("object",), list: ("array",), int: ("integer", "number")}


class Values:
    def __init__(self, arguments: dict[str, Any]) -> None:
        self.known: dict[str | int, Any] = dict(arguments.items())
        self._characters = 0

    def of(self, expression: compiled.Expression) -> Any:
        match expression:
            case compiled.TextExpression():
                return self.text(expression)
            case compiled.ArrayExpression(items=items):
                return [self.of(item) for item in items]
            case compiled.ObjectExpression(fields=fields):
                return {key: self.of(value) for key, value in fields.items()}
            case compiled.Reference():
                self._count_characters(len(json.dumps(value := self._find(expression), ensure_ascii=False)))
                return value
        return expression

    def text(self, text: str | compiled.TextExpression) -> str:
        if isinstance(text, str):
            return text
        strings = []
        for piece in text.pieces:
            for string in self._strings(piece):
                if not isinstance(string, str):
                    raise InputError(f"The program adds {string!r:.60} to text, so it must be a string")
                self._count_characters(len(string) + 8)
                strings.append(string)
        return "".join(strings)

    def _strings(
        self, piece: str | compiled.Reference | compiled.Formatted | compiled.Joined
    ) -> Iterator[Any]:
        match piece:
            case str():
                yield piece
            case compiled.Reference():
                yield self._find(piece)
            case compiled.Formatted(value=reference):
                yield format(self._find(reference))
            case compiled.Joined(separator=separator, items=reference):
                items = self._find(reference)
                if not isinstance(items, list | dict | str):
                    raise InputError(f"The program joins {items!r:.60}, so it must be a list")
                for index, item in enumerate(items):
                    yield from (separator, item) if index else (item,)

    def _find(self, reference: compiled.Reference) -> Any:
        try:
            value = self.known[reference.source]
            for key in reference.path:
                value = value[key]
        except (LookupError, TypeError):
            source = "a generated value" if isinstance(reference.source, int) else repr(reference.source)
            raise InputError(
                f"The program takes {list(reference.path)} of {source}, which lacks it"
            ) from None
        return next((label for known, label in reference.labels if known == value), value)

    def _count_characters(self, characters: int) -> None:
        self._characters += characters
        if self._characters > MAX_CHARACTERS:
            raise InputError(f"A compiled program may build {MAX_CHARACTERS} characters of text in all")


class Completer:
    """Converts valid JSON as its Python type would: fills in defaults, and casts numbers to int or float."""

    def __init__(self) -> None:
        self._root: Any = {}
        self._visits = 0
        """The work done so far, over all the values of a run."""

    def complete(self, value: Any, schema: Any) -> Any:
        self._root = schema
        try:
            return self._completed(value, schema)
        except (AttributeError, TypeError, KeyError, OverflowError, RecursionError):
            raise InputError("The compiled program has a schema that is not a Python type's") from None

    def _completed(self, value: Any, given: Any) -> Any:
        schema = self._best_member(value, given)
        if isinstance(value, dict):
            properties, others = schema.get("properties", {}), schema.get("additionalProperties")
            found = {key: self._completed(item, properties.get(key, others)) for key, item in value.items()}
            return self._with_defaults(found, properties)
        if isinstance(value, list):
            first, others = schema.get("prefixItems", []), schema.get("items")
            return [
                self._completed(item, first[i] if i < len(first) else others) for i, item in enumerate(value)
            ]
        if type(value) in (int, float) and schema.get("type") in ("integer", "number"):
            return float(value) if schema["type"] == "number" else int(value)
        return value

    def _with_defaults(self, found: dict[str, Any], properties: dict[str, Any]) -> dict[str, Any]:
        self._visit(len(properties))
        whole = {}
        for key, schema in properties.items():
            if key in found:
                whole[key] = found[key]
            elif isinstance(schema, dict) and "default" in schema:
                self._visit(len(json.dumps(schema["default"])) // 16)
                whole[key] = schema["default"]
        return whole | found

    def _best_member(self, value: Any, schema: Any) -> dict[str, Any]:
        """The member of a union schema that matches the value most closely."""
        members = list(self._members(schema))
        if len(members) == 1:
            return members[0]
        kinds = _JSON_TYPES.get(type(value), ())
        fitting = (
            one for kind in kinds for one in members if one.get("type") == kind and self._fits(value, one)
        )
        return next(fitting, {})

    def _fits(self, value: Any, schema: dict[str, Any]) -> bool:
        if not isinstance(value, dict):
            return True
        properties, required = schema.get("properties", {}), schema.get("required", ())
        self._visit(len(value) + len(required))
        is_closed = schema.get("additionalProperties") is False
        return all(key in value for key in required) and all(
            item in properties[key].get("enum", [properties[key].get("const", item)])
            if key in properties
            else not is_closed
            for key, item in value.items()
        )

    def _members(self, schema: Any) -> Iterator[dict[str, Any]]:
        self._visit(1)
        if not isinstance(schema, dict):
            yield {}
        elif "$ref" in schema:
            yield from self._members(self._root["$defs"][schema["$ref"].removeprefix("#/$defs/")])
        elif union := schema.get("anyOf") or schema.get("oneOf"):
            for member in union:
                yield from self._members(member)
        else:
            yield schema

    def _visit(self, count: int) -> None:
        self._visits += count
        if self._visits > MAX_VISITS:
            raise InputError("A value and its schema are too large together")
