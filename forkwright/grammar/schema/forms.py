"""The types of the schema graph. A node is a union of forms, and a form constrains one JSON type."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from itertools import chain, permutations
from typing import Any, ClassVar

from forkwright.grammar.patterns import Pattern
from forkwright.grammar.schema.alternatives import Bound
from forkwright.grammar.schema.document import Schema
from forkwright.grammar.schema.formats import ENDLESS_DIGITS

EXACT_INTEGERS = 2**53
"""Grammar engines store numbers as floats, which represent integers exactly up to this value."""
MAX_DIGITS = 21
"""Enough for any 64-bit integer, and any float as Python prints it."""

_MANY_OPTIONAL = range(8, 65)
"""The counts of optional properties that may come in any order. With more, engines are too slow."""
_KIND_OF_CLASS = {str: "string", int: "number", float: "number"}


@dataclass(eq=False)
class SchemaNode:
    """The values that satisfy every subschema in `terms`."""

    terms: tuple[Schema, ...]
    forms: list["Form"] = field(default_factory=list)
    checked: bool = False
    """Whether the mask allows invalid values, so that each value must be checked when it is complete."""
    cost: float = math.inf
    """The approximate length of the shortest value in characters; infinite if there is no value."""
    lists_containers: bool = False
    """Whether its literals include an array or an object, whose members then have no form to track."""

    def children(self) -> Iterator["SchemaNode"]:
        for form in self.forms:
            if isinstance(form, Array | Object):
                yield from form.children()


@dataclass(eq=False)
class Literals:
    values: list[Any]
    texts: list[str]
    """The values as JSON, shortest first."""

    def cost(self) -> float:
        return len(self.texts[0])

    @cached_property
    def kinds(self) -> set[str]:
        return {_KIND_OF_CLASS.get(type(value), "other") for value in self.values}


@dataclass(eq=False)
class Number:
    kinds: ClassVar = {"number"}
    whole: bool
    low: Bound
    high: Bound
    multiple: Fraction | None = None

    def cost(self) -> float:
        return len(str(int(max(self.low.value, -self.high.value, 0)))) + (not self.whole) / 2

    def holds(self, number: Fraction) -> bool:
        low, high, value = self.low, self.high, float(number)
        is_above = low.value < value or low == (value, False)
        is_below = value < high.value or high == (value, False)
        return is_above and is_below and not (self.multiple and number % self.multiple)

    def is_wide(self) -> bool:
        """Whether a finite bound is too large for a float to represent exactly."""
        return any(EXACT_INTEGERS <= abs(bound.value) < math.inf for bound in (self.low, self.high))


@dataclass(eq=False)
class String:
    kinds: ClassVar = {"string"}
    least: int
    most: float
    patterns: list[Pattern]
    formats: list[str]

    @property
    def shortest(self) -> int:
        return max([self.least, *(len(one.example) for one in self.patterns)])

    @cached_property
    def most_digits(self) -> float:
        """The cap on consecutive digits. It is finite only if a pattern or format allows an endless run."""
        is_endless = any(one.has_endless_digits() for one in self.patterns) or ENDLESS_DIGITS & {
            *self.formats
        }
        return max(MAX_DIGITS, self.shortest) if is_endless and self.most == math.inf else math.inf

    def cost(self) -> float:
        return 2 + max(self.shortest, 12 * len(self.formats)) if self.shortest <= self.most else math.inf


@dataclass(eq=False)
class Array:
    kinds: ClassVar = {"other"}
    prefix: list[SchemaNode]
    rest: SchemaNode
    least: int
    most: float
    unique: bool
    contains: list[SchemaNode]
    """For each `contains` keyword, the items that satisfy it."""

    def children(self) -> list[SchemaNode]:
        return [*self.prefix, self.rest, *self.contains]

    def item(self, index: int) -> SchemaNode:
        return self.prefix[index] if index < len(self.prefix) else self.rest

    def cost(self) -> float:
        others = self.least - len(self.prefix)
        total = sum(node.cost + 2 for node in self.prefix[: self.least])
        return 2 + total + (min(others, EXACT_INTEGERS) * (self.rest.cost + 2) if others > 0 else 0)


@dataclass(eq=False)
class Object:
    kinds: ClassVar = {"other"}
    members: dict[str, SchemaNode]
    required: list[str]
    patterned: list[tuple[Pattern, SchemaNode]]
    rest: SchemaNode
    least: int
    most: float
    name_terms: list[Schema]
    """The `propertyNames` subschemas."""
    parts: list[list[str]]
    """The names that each merged subschema declares. These groups may come in any order."""

    def children(self) -> list[SchemaNode]:
        return [*self.members.values(), *self.unnamed()]

    def member(self, name: str) -> list[SchemaNode]:
        return [self.members[name]] if name in self.members else self.unnamed()

    @cached_property
    def optional(self) -> list[str]:
        required = set(self.required)
        return [name for name, node in self.members.items() if node.forms and name not in required]

    @cached_property
    def unordered(self) -> list[str]:
        """The optional properties that may come in any order, because a model cannot keep so many in order.

        The mask then lets a name repeat, and a check rejects it.
        """
        return self.optional if len(self.optional) in _MANY_OPTIONAL and not self.patterned else []

    @cached_property
    def capacity(self) -> float:
        is_open = any(node.forms for node in self.unnamed())
        return self.most if is_open else min(self.most, len(self.required) + len(self.optional))

    @cached_property
    def orders(self) -> list[list[str]]:
        """The key orders that the mask allows.

        Besides the schema's order, required properties may come first: a model that starts with those could
        otherwise not write the optional ones that are declared earlier. That order omits `unordered`
        properties.
        """
        stated = [name for name, node in self.members.items() if node.forms]
        optional = set(self.optional)
        required = [name for name in stated if name not in optional]
        required_first = required if self.unordered else required + self.optional
        orders = [required_first] if stated == required + self.optional else [stated, required_first]
        for parts in permutations(self.parts) if self.parts and not self.unordered else ():
            order = [name for name in dict.fromkeys(chain(*parts, stated)) if name in stated]
            orders += [] if order in orders else [order]
        return orders

    def unnamed(self) -> list[SchemaNode]:
        """The nodes for the value of a property that is not in `members`."""
        return [*(node for _, node in self.patterned), self.rest]

    def cost(self) -> float:
        total = 2 + sum(len(name) + 6 + self.members[name].cost for name in self.required)
        missing = self.least - len(self.required)
        if missing <= 0:
            return total
        optional = sorted(node.cost for name, node in self.members.items() if name not in self.required)
        unnamed = min(node.cost for node in self.unnamed())
        costs = [min(cost, unnamed) + 8 for cost in optional[:missing]]
        others = min(missing - len(costs), EXACT_INTEGERS)
        return total + sum(costs) + (others * (unnamed + 8) if others else 0)


Form = Literals | Number | String | Array | Object
