"""Serializes the schema graph as a JSON Schema that uses only keywords which engines enforce well."""

import math
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from typing import Any

from forkwright.grammar.patterns import Pattern, literal
from forkwright.grammar.schema.alternatives import Bound
from forkwright.grammar.schema.document import Keywords, Schema
from forkwright.grammar.schema.formats import FORMAT_PATTERNS, MASKED_FORMATS
from forkwright.grammar.schema.forms import (
    EXACT_INTEGERS,
    Array,
    Form,
    Literals,
    Number,
    Object,
    SchemaNode,
    String,
)

_INLINE_DEPTH = 12
_MAX_DECIMAL_VARIANTS = 64
_LARGEST_BOUND = 9e18
_LARGEST_DIVISOR = 4096
"""The largest `multipleOf` that is masked, since an engine keeps a state for each remainder."""
_UNREACHABLE_COUNT = 2**24
"""A maximum of this size or more is dropped, since no context is that long."""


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
                return [{"enum": form.values}, *_decimal_variants(form.values)]
            case Number():
                return [_number(form), *_bound_prefixes(form)]
            case String():
                return [_string(form)]
            case Array():
                return [self._array(form, depth)]
            case Object():
                return [self._object(form, order, depth) for order in form.orders]

    def _array(self, form: Array, depth: int) -> Keywords:
        items = [*form.prefix, form.rest]
        most = min(form.most, next((index for index, node in enumerate(items) if not node.forms), math.inf))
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
        elif unordered := [name for name in form.unordered if name not in order]:
            schema["patternProperties"] = {
                f"^{literal(name)}$": self._use(form.members[name], depth) for name in unordered
            }
        if len(order + forbidden) == len(form.required):  # Engines count only what follows named properties.
            schema |= _counts("Properties", form.least, form.most)
        return schema


def _child_uses(node: SchemaNode) -> Iterator[SchemaNode]:
    for form in node.forms:
        if isinstance(form, Array | Object):
            yield from form.children() * (len(form.orders) if isinstance(form, Object) else 1)


def _decimal_variants(values: list[Any]) -> list[Keywords]:
    """Schemas that allow `1.0` for each whole number in an enum that has floats.

    Engines write an enumerated 1.0 as `1`, so a model that wants `1.0` would be forced on to a value such as
    1.5.
    """
    numbers = [value for value in values if type(value) in (int, float)]
    if len(numbers) > _MAX_DECIMAL_VARIANTS or not any(type(number) is float for number in numbers):
        return []
    return [_decimal_variant(int(n)) for n in numbers if n % 1 == 0 and abs(n) < EXACT_INTEGERS // 2]


def _decimal_variant(whole: int) -> Keywords:
    """A schema for exactly `1` and `1.0`, given 1. A range from 1 to 1 would allow only `1`."""
    return {
        "type": "number",
        "exclusiveMinimum": whole - 0.5,
        "exclusiveMaximum": whole + 0.5,
        "multipleOf": 0.5,
    }


def _bound_prefixes(form: Number) -> Iterator[Keywords]:
    """Schemas for the prefixes of a bound, which llguidance's ranges miss: 9.9 for 9.99, 2.0 for 2.05."""
    for bound in (form.low.value, form.high.value):
        text = format(Decimal(str(bound)), "f")
        for end in range(text.index(".") + 2, len(text)) if "." in text else ():
            number = Fraction(text[:end])
            if form.holds(number) and text[:end] == repr(float(number)):
                yield _decimal_variant(int(number)) if number % 1 == 0 else {"enum": [float(number)]}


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
    patterns = [*form.patterns, *(FORMAT_PATTERNS[name] for name in form.formats if name in FORMAT_PATTERNS)]
    parts = [{"pattern": _anchored(pattern)} for pattern in patterns]
    parts += [{"format": name} for name in form.formats if name in MASKED_FORMATS]
    schema = {"type": "string", **_counts("Length", form.least, form.most), **(parts[0] if parts else {})}
    return schema | {"allOf": parts[1:]} if parts[1:] else schema


def _anchored(pattern: Pattern) -> str:
    return f"^{pattern.text}$"


def _counts(what: str, least: int, most: float) -> Keywords:
    counts: Keywords = {f"min{what}": least} if least else {}
    return counts | {f"max{what}": most} if most < _UNREACHABLE_COUNT else counts
