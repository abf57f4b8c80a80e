"""Normalizes a schema of any draft to draft 2020-12, resolving references and dropping annotations."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jsonpointer import escape
from jsonschema import Draft202012Validator
from jsonschema.validators import validator_for
from jsonschema_specifications import REGISTRY
from referencing import Specification
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012, lookup_recursive_ref, specification_with

from forkwright.grammar.patterns import Pattern, translate
from forkwright.grammar.schema.repairs import repaired
from forkwright.grammar.work import WorkBudget
from forkwright.protocol.errors import GrammarError

Keywords = dict[str, Any]
Schema = Keywords | bool

TYPE_NAMES = ("null", "boolean", "integer", "number", "string", "array", "object")
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_ONE_SCHEMA = {"not", "if", "then", "else", "items", "additionalItems", "contains", "unevaluatedItems"}
_ONE_SCHEMA |= {"additionalProperties", "propertyNames", "unevaluatedProperties"}
_SCHEMA_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems"}
_SCHEMA_MAPS = {"properties", "patternProperties", "dependentSchemas"}
_COMPANIONS = {"if": ("then", "else"), "dependentSchemas": ("minContains", "maxContains")}
_ALWAYS_READ = {"additionalItems", "dependencies", "exclusiveMinimum", "exclusiveMaximum"}


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _is_finite(value: Any) -> bool:
    if isinstance(value, list | dict):
        return all(map(_is_finite, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, float) or math.isfinite(value)


def _are_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _are_types(value: Any) -> bool:
    return all(name in TYPE_NAMES for name in (value if isinstance(value, list) else [value]))


_COUNT = ("a whole number, zero or more", lambda value: _is_number(value) and value >= 0 and value % 1 == 0)
_EXPECTED: dict[str, tuple[str, Callable[[Any], bool]]] = {
    **{
        f"{end}{what}": _COUNT
        for end in ("min", "max")
        for what in ("Length", "Items", "Properties", "Contains")
    },
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), ("a number", _is_number)),
    **dict.fromkeys((*_REFERENCES, "pattern", "format"), ("a string", lambda value: isinstance(value, str))),
    **dict.fromkeys(_SCHEMA_LISTS, ("a list of schemas", lambda value: isinstance(value, list))),
    **dict.fromkeys((*_SCHEMA_MAPS, "dependencies"), ("an object", lambda value: isinstance(value, dict))),
    "dependentRequired": (
        "lists of names",
        lambda v: isinstance(v, dict) and all(map(_are_names, v.values())),
    ),
    "enum": ("a list of JSON values", lambda value: isinstance(value, list) and _is_finite(value)),
    "multipleOf": ("a number above zero", lambda value: _is_number(value) and value > 0),
    "required": ("a list of names", _are_names),
    "type": (f"among {', '.join(TYPE_NAMES)}", _are_types),
    "uniqueItems": ("true or false", lambda value: isinstance(value, bool)),
}


class _Draft(NamedTuple):
    keywords: frozenset[str]
    specification: Specification[Any]

    @classmethod
    def of(cls, schema: Any) -> "_Draft | None":
        dialect = schema.get("$schema") if isinstance(schema, dict) else None
        if not isinstance(dialect, str):
            return None
        if "json-schema.org/draft-" in dialect:
            dialect = dialect.replace("https:", "http:")
        validator = validator_for({"$schema": dialect}, default=Draft202012Validator)
        return cls.read_by(validator, specification_with(dialect, default=DRAFT202012))

    @classmethod
    def read_by(cls, validator: Any, specification: Specification[Any]) -> "_Draft":
        companions = [
            name for key, names in _COMPANIONS.items() if key in validator.VALIDATORS for name in names
        ]
        return cls(frozenset([*validator.VALIDATORS, *companions, *_ALWAYS_READ]), specification)


_LATEST = _Draft.read_by(Draft202012Validator, DRAFT202012)


class Document:
    """A normalized schema. Every `$ref` in it is a key of `targets`, and every regex a key of `patterns`."""

    def __init__(
        self,
        source: Schema,
        work: WorkBudget,
        namespace: str = "",
        repair: Callable[[Keywords], Keywords] = repaired,
    ) -> None:
        self.targets: dict[str, Schema] = {}
        self.patterns: dict[str, Pattern] = {}
        self.has_draft_4 = False
        """Whether any part is of draft 4, where `1.0` is not an integer."""
        self._source = source
        self._repair = repair
        self._namespace = namespace
        self._work = work
        self._origins: dict[int, Keywords] = {}
        self._names: dict[tuple[Any, ...], str] = {}
        self._unread: list[tuple[str, Any, Any, _Draft]] = []
        draft = _Draft.of(source) or _LATEST
        if draft.specification.name == "draft-03":
            raise self.error(source, "$schema", "names draft 3; drafts 4 to 2020-12 are supported")
        resource = draft.specification.create_resource(source)
        uri = (resource.id() or "") if _has_plain_id(source) else ""
        self._resolver = REGISTRY.with_resource(uri, resource).resolver(uri)
        root = self._name(source, self._resolver, draft)
        while self._unread:
            name, target, resolver, draft = self._unread.pop()
            self.targets[name] = self._read(target, resolver, draft)
        self.root = self.targets[root]

    def error(self, schema: Schema, keyword: str, reason: str) -> GrammarError:
        """Build the error for a keyword of `schema`, with its JSON pointer in the original schema."""
        path = next(_paths_to(self._origins.get(id(schema), schema), self._source), [])
        pointer = "".join(f"/{escape(str(step))}" for step in [*path, keyword])
        return GrammarError(f"{keyword!r} at {pointer} {reason}", keyword, pointer)

    def _read(self, schema: Schema, resolver: Any, draft: _Draft) -> Schema:
        if isinstance(schema, bool):
            return schema
        self._work.spend(1 + len(schema))
        self.has_draft_4 |= draft.specification.name == "draft-04"
        keywords = self._repair({key: value for key, value in schema.items() if key in draft.keywords})
        if "$ref" in keywords and "dependentSchemas" not in draft.keywords:
            keywords = {"$ref": keywords["$ref"]}  # Until draft 2019-09, a reference hides its siblings.
        result: Keywords = {}
        for keyword, value in _modernize(keywords).items():
            expected, test = _EXPECTED.get(keyword, ("", None))
            if test and not test(value):
                raise self.error(schema, keyword, f"must be {expected}, not {str(value)[:80]}")
            if keyword in _REFERENCES:
                name = self._resolve(schema, keyword, resolver, draft)
                result = {"allOf": [result], "$ref": name} if "$ref" in result else result | {"$ref": name}
            else:
                result[keyword] = self._read_value(schema, keyword, value, resolver, draft)
        self._origins[id(result)] = schema
        # OpenAPI's `nullable`. It is read as a union, so that it also holds beside `enum` and `$ref`.
        return {"anyOf": [result, {"type": "null"}]} if schema.get("nullable") is True else result

    def _read_value(self, schema: Keywords, keyword: str, value: Any, resolver: Any, draft: _Draft) -> Any:
        def read(child: Any) -> Schema:
            if not isinstance(child, dict | bool):
                raise self.error(schema, keyword, f"holds {str(child)[:80]} where a schema must be")
            child_draft = _Draft.of(child) or draft
            return self._read(child, _enter(child, resolver, child_draft), child_draft)

        if keyword in ("pattern", "patternProperties"):
            for pattern in [value] if keyword == "pattern" else value:
                self._read_pattern(schema, keyword, pattern)
        if keyword in _ONE_SCHEMA:
            return read(value)
        if keyword in _SCHEMA_LISTS:
            return [read(child) for child in value]
        if keyword in _SCHEMA_MAPS:
            return {name: read(child) for name, child in value.items()}
        return int(value) if _EXPECTED.get(keyword) is _COUNT else value

    def _read_pattern(self, schema: Keywords, keyword: str, pattern: str) -> None:
        if pattern not in self.patterns:
            try:
                self.patterns[pattern] = translate(pattern, whole=False)
            except GrammarError as error:
                raise self.error(schema, keyword, f"is refused: {error}") from None
            self._work.spend(50 + 4 * len(pattern) + self.patterns[pattern].size)

    def _resolve(self, schema: Keywords, keyword: str, resolver: Any, draft: _Draft) -> str:
        # Many old schemas give subschemas an id but still write references from the root, so try that too.
        for base in (resolver, self._resolver):
            try:
                found = (
                    lookup_recursive_ref(base) if keyword == "$recursiveRef" else base.lookup(schema[keyword])
                )
                draft = _Draft.of(found.resolver.lookup("").contents) or draft
            except (Unresolvable, LookupError, AttributeError, TypeError, ValueError):
                continue
            if isinstance(found.contents, dict | bool):
                return self._name(found.contents, found.resolver, draft)
        reason = f"names {schema[keyword][:200]!r}, which is not in this schema; nothing is fetched"
        raise self.error(schema, keyword, reason)

    def _name(self, target: Schema, resolver: Any, draft: _Draft) -> str:
        """Name a reference's target, and queue it for reading.

        A dynamic reference depends on the dynamic scope, so a target gets one name for each scope.
        """
        self._work.spend(5)
        scope = [uri for uri, _ in resolver.dynamic_scope()] if "dependentSchemas" in draft.keywords else []
        key = (id(target), *dict.fromkeys(reversed(scope)))
        if key not in self._names:
            self._names[key] = f"#/$defs/{self._namespace}{len(self._names)}"
            self._unread.append((self._names[key], target, resolver, draft))
        return self._names[key]


def in_place(schema: Keywords, targets: dict[str, Schema]) -> Iterator[tuple[str, Schema]]:
    """The subschemas that apply to the same value as `schema`, each with its keyword."""
    for keyword, value in schema.items():
        if keyword == "$ref":
            yield keyword, targets[value]
        elif keyword in ("not", "if", "then", "else"):
            yield keyword, value
        elif keyword in ("allOf", "anyOf", "oneOf", "dependentSchemas"):
            yield from ((keyword, child) for child in (value.values() if isinstance(value, dict) else value))


def _modernize(keywords: Keywords) -> Keywords:
    """Rewrite older drafts' keywords, detected by syntax since `$schema` is often missing or wrong."""
    additional = keywords.pop("additionalItems", True)
    if isinstance(keywords.get("items"), list):
        keywords |= {"prefixItems": keywords.pop("items")} | (
            {} if additional is True else {"items": additional}
        )
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(keywords.get(flag), bool) and keywords.pop(flag) and bound in keywords:
            keywords[flag] = keywords.pop(bound)
    if isinstance(keywords.get("dependencies"), dict):
        for name, needs in keywords.pop("dependencies").items():
            keyword = "dependentRequired" if isinstance(needs, list) else "dependentSchemas"
            if isinstance(others := keywords.get(keyword, {}), dict):
                keywords[keyword] = {name: needs} | others
    if "const" in keywords and "enum" not in keywords:
        keywords["enum"] = [keywords.pop("const")]
    return keywords


def _has_plain_id(schema: Schema) -> bool:
    return isinstance(schema, dict) and all(isinstance(schema.get(key, ""), str) for key in ("id", "$id"))


def _enter(schema: Schema, resolver: Any, draft: _Draft) -> Any:
    if isinstance(schema, bool) or not (schema.get("$id") or schema.get("id")) or not _has_plain_id(schema):
        return resolver
    return resolver.in_subresource(draft.specification.create_resource(schema))


def _paths_to(target: Any, value: Any) -> Iterator[list[str | int]]:
    if value is target:
        yield []
    elif isinstance(value, dict | list):
        for step, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from ([step, *path] for path in _paths_to(target, child))
