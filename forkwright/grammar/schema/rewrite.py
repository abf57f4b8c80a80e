"""Serializes the schema graph as a plain JSON Schema, for the engines other than llguidance."""

import math
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from forkwright.grammar.patterns import Pattern
from forkwright.grammar.schema.alternatives import Bound
from forkwright.grammar.schema.document import Keywords, Schema
from forkwright.grammar.schema.formats import FORMAT_PATTERNS
from forkwright.grammar.schema.forms import (
    EXACT_INTEGERS,
    UNREACHABLE_COUNT,
    Array,
    Form,
    Literals,
    Number,
    Object,
    SchemaNode,
    String,
)

_INLINE_DEPTH = 12
_LARGEST_BOUND = 9e18
_LARGEST_DIVISOR = 4096
"""The largest `multipleOf` that is masked, since an engine keeps a state for each remainder."""
_BUILT_IN_FORMATS = {"date", "date-time", "duration", "hostname", "ipv4", "ipv6", "time", "uri", "uuid"}


def plain_schema(root: SchemaNode) -> Keywords:
    return _SchemaSerializer(root).schema()


class _SchemaSerializer:
    def __init__(self, root: SchemaNode) -> None:
        self._root = root
        self._uses = Counter([root])
        self._names: dict[SchemaNode, str] = {}
        self._named: list[SchemaNode] = []
        reached = [root]
        for node in reached:
            for child in _child_uses(node):
                self._uses[child] += 1
                reached += [child] if self._uses[child] == 1 else []

    def schema(self) -> Keywords:
        schema = self._use(self._root, 0)
        assert isinstance(schema, dict)
        definitions = {self._names[node]: self._define(node, 0) for node in self._named}
        return schema | {"$defs": definitions} if definitions else schema

    def _use(self, node: SchemaNode, depth: int) -> Schema:
        if not node.forms or not node.terms:
            return {} if node.forms else False
        if self._uses[node] == 1 and depth < _INLINE_DEPTH:
            return self._define(node, depth + 1)
        if node not in self._names:
            self._names[node] = f"n{len(self._names)}"
            self._named.append(node)
        return {"$ref": f"#/$defs/{self._names[node]}"}

    def _define(self, node: SchemaNode, depth: int) -> Keywords:
        options = [option for form in node.forms for option in self._serialize(form, depth)]
        return options[0] if len(options) == 1 else {"anyOf": options}

    def _serialize(self, form: Form, depth: int) -> list[Keywords]:
        match form:
            case Literals():
                return _literals(form)
            case Number():
                return [_number(form)]
            case String():
                return [_string(form)]
            case Array():
                return [self._array(form, depth)]
            case Object():
                return [self._object(form, order, depth) for order in _orders(form)]

    def _array(self, form: Array, depth: int) -> Keywords:
        most = form.capacity
        schema: Keywords = {"type": "array", **_counts("Items", form.least, most)}
        if prefix := [self._use(node, depth) for index, node in enumerate(form.prefix) if index < most]:
            schema["prefixItems"] = prefix
        return schema | {"items": self._use(form.rest, depth)}

    def _object(self, form: Object, order: list[str], depth: int) -> Keywords:
        closed = not any(node.forms for node in form.unnamed())
        forbidden = [] if closed else [name for name, node in form.members.items() if not node.forms]
        schema = {
            "type": "object",
            "properties": {name: self._use(form.members[name], depth) for name in order + forbidden},
            "required": form.required,
            "additionalProperties": self._use(form.rest, depth),
        }
        if form.patterned and not closed:
            patterned = {_anchored(key): self._use(node, depth) for key, node in form.patterned}
            schema["patternProperties"] = patterned
        if len(order + forbidden) == len(form.required):  # Engines count only what follows named properties.
            schema |= _counts("Properties", form.least, form.most)
        return schema


def _child_uses(node: SchemaNode) -> Iterator[SchemaNode]:
    for form in node.forms:
        if isinstance(form, Array | Object):
            yield from form.children() * (len(_orders(form)) if isinstance(form, Object) else 1)


def _orders(form: Object) -> list[list[str]]:
    """The schema's order of keys, and that with the required ones first. A plain schema fixes the order."""
    stated = [name for name, node in form.members.items() if node.forms]
    required_first = sorted(stated, key=set(form.optional).__contains__)
    return [stated] if stated == required_first else [stated, required_first]


def _literals(form: Literals) -> list[Keywords]:
    """An integer that a float cannot hold becomes a range, since an engine would round it."""

    def is_wide(value: Any) -> bool:
        return type(value) is int and abs(value) >= EXACT_INTEGERS

    ranges = [_number(Number(True, Bound(value), Bound(value))) for value in form.values if is_wide(value)]
    others = [value for value in form.values if not is_wide(value)]
    return [*ranges, {"enum": others}] if others else ranges


def _number(form: Number) -> Keywords:
    schema: Keywords = {"type": "integer" if form.whole else "number"}
    if low := _floor(form.low):
        schema["exclusiveMinimum" if low.exclusive else "minimum"] = low.value
    if high := _floor(Bound(-form.high.value, form.high.exclusive)):
        schema["exclusiveMaximum" if high.exclusive else "maximum"] = -high.value
    if form.multiple:
        step = form.multiple.numerator if form.whole else float(form.multiple)
        if int(format(Decimal(str(step)), "f").replace(".", "")) <= _LARGEST_DIVISOR:
            schema["multipleOf"] = step
    return schema


def _floor(bound: Bound) -> Bound | None:
    """Round a lower bound down to one that an engine can represent. None if there is none."""
    if abs(bound.value) < EXACT_INTEGERS:
        return bound
    if bound.value < -_LARGEST_BOUND:
        return None
    return Bound(int(math.nextafter(min(bound.value, _LARGEST_BOUND), -math.inf)))


def _string(form: String) -> Keywords:
    others = [name for name in form.formats if name not in _BUILT_IN_FORMATS]
    patterns = [*form.patterns, *(one for name in others for one in FORMAT_PATTERNS.get(name, ()))]
    parts = [{"pattern": _anchored(pattern)} for pattern in patterns]
    parts += [{"format": name} for name in form.formats if name in _BUILT_IN_FORMATS]
    schema = {"type": "string", **_counts("Length", form.least, form.most), **(parts[0] if parts else {})}
    return schema | {"allOf": parts[1:]} if parts[1:] else schema


def _anchored(pattern: Pattern) -> str:
    return f"^{pattern.text}$"


def _counts(what: str, least: int, most: float) -> Keywords:
    counts: Keywords = {f"min{what}": least} if least else {}
    return counts | {f"max{what}": most} if most < UNREACHABLE_COUNT else counts
