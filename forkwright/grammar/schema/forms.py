"""The types of the schema graph. A node is a union of forms, and a form constrains one JSON type."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from decimal import Decimal
from fractions import Fraction
from functools import cached_property
from typing import Any, ClassVar

from forkwright.grammar.patterns import Pattern
from forkwright.grammar.quotes import QUOTE_FORMAT
from forkwright.grammar.schema.alternatives import Bound
from forkwright.grammar.schema.document import Schema
from forkwright.grammar.schema.formats import ENDLESS_DIGITS, FORMAT_PATTERNS, lengths

EXACT_INTEGERS = 2**53
"""A float represents every integer up to this value."""
MAX_DIGITS = 40
"""The cap on a run of digits, which a model may never end. It allows a 128-bit integer or a tracking code."""
FRACTION_DIGITS = 21
"""The cap on the significant digits of a fraction, which is more than a float holds."""
EXPONENT_DIGITS = 3
UNREACHABLE_COUNT = 2**24
"""A maximum length or count of this size or more is not masked, since no context is that long."""
ESCAPABLE = re.compile(r"""([^ -~]|["\\/&'+<=>`])""")
"""A character that common serializers may escape: any but printable ASCII, or one special in JSON or HTML."""

_PARAMETER_BITS = 60
"""llguidance has 64 bits for an object's state, of which the others count undeclared keys."""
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
    digits_only: bool = False
    """As for `Number`. It applies to the values that are not floats."""

    def cost(self) -> float:
        return len(self.texts[0])

    @cached_property
    def kinds(self) -> set[str]:
        return {_KIND_OF_CLASS.get(type(value), "other") for value in self.values}

    @cached_property
    def has_escapes(self) -> bool:
        return any(isinstance(value, str) and ESCAPABLE.search(value) for value in self.values)

    @cached_property
    def numbers(self) -> list[float]:
        return [value for value in self.values if type(value) in (int, float)]

    @cached_property
    def ranges(self) -> list["Number"]:
        """Each number as a range that holds only itself."""
        return [Number(type(number) is int, Bound(number), Bound(number)) for number in self.numbers]


@dataclass(eq=False)
class Number:
    kinds: ClassVar = {"number"}
    whole: bool
    low: Bound
    high: Bound
    multiple: Fraction | None = None
    digits_only: bool = False
    """Whether an integer must have no fraction and no exponent, as in draft 4."""

    def cost(self) -> float:
        low, high, _step = self._exact
        if self.multiple and low > -math.inf and not self.holds_any(low, high + 1):
            return math.inf
        return len(str(int(max(self.low.value, -self.high.value, 0)))) + (not self.whole) / 2

    @cached_property
    def is_approximate(self) -> bool:
        """Whether the grammar allows invalid numbers, so that the reader must narrow the mask."""
        is_bounded = self.low.value > -math.inf or self.high.value < math.inf
        return bool(self.multiple) or (self.is_wide() if self.whole else is_bounded)

    @cached_property
    def negated(self) -> "Number":
        low, high = self.low, self.high
        return replace(self, low=Bound(-high.value, high.exclusive), high=Bound(-low.value, low.exclusive))

    @cached_property
    def digits_needed(self) -> int:
        """How many digits it takes to spell the bounds and the step."""
        # A large bound on a non-integer needs no extra digits, since an exponent can reach it.
        numbers = [bound for bound in (self.low.value, self.high.value) if self.whole or abs(bound) < 1]
        numbers += [max(self.low.value, -self.high.value, 0)]
        finite = [Fraction(str(number)) for number in numbers if abs(number) < math.inf]
        return max(len(positional(number)) + 1 for number in [*finite, self.multiple or Fraction()])

    def holds(self, number: Fraction | int) -> bool:
        low, _high, step = self._exact
        is_above = number > low if self.low.exclusive else number >= low
        return is_above and not self.is_exceeded_by(number) and not (step and number % step)

    def is_exceeded_by(self, number: Fraction | int) -> bool:
        _low, high, _step = self._exact
        return bool(number >= high if self.high.exclusive else number > high)

    def holds_any(self, start: Fraction | int, stop: Fraction | int) -> bool:
        """Whether it holds a number from `start` up to, but not including, `stop`."""
        low, high, step = self._exact
        first = max(start, low)
        if not step:
            return first < stop and (first < high or self.holds(first))
        first = -(-first // step) * step
        first += step if first == low and self.low.exclusive else 0
        return first < stop and not self.is_exceeded_by(first)

    @cached_property
    def _exact(self) -> tuple[Any, Any, Fraction | int | None]:
        """The bounds as the decimals that the schema spells, and the step between valid numbers."""
        low, high = (
            Fraction(str(value)) if type(value) is float and math.isfinite(value) else value
            for value in (self.low.value, self.high.value)
        )
        return low, high, (self.multiple or 1).numerator if self.whole else self.multiple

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

    @cached_property
    def is_free(self) -> bool:
        return not (self.least or self.patterns or self.formats) and self.most == math.inf

    @property
    def shortest(self) -> int:
        return max([self.least, *(len(one.example) for one in self.patterns)])

    @cached_property
    def most_digits(self) -> float:
        """The cap on consecutive digits. It is finite only if a pattern or format allows an endless run."""
        if self.most < math.inf:
            return math.inf
        if ENDLESS_DIGITS.intersection(self.formats):
            return max(FRACTION_DIGITS, self.shortest)
        is_endless = any(one.has_endless_digits() for one in self.patterns)
        return max(MAX_DIGITS, self.shortest) if is_endless else math.inf

    def cost(self) -> float:
        return (
            2 + max(self.shortest, 12 * len(set(self.formats) - {QUOTE_FORMAT}))
            if self._has_a_length
            else math.inf
        )

    @cached_property
    def all_patterns(self) -> list[Pattern]:
        return [*self.patterns, *(one for name in self.formats for one in FORMAT_PATTERNS.get(name, ()))]

    @cached_property
    def _has_a_length(self) -> bool:
        """Whether some length suits every keyword. If none does, the grammar would lead to a dead end."""
        if not self.least and self.most == math.inf and len(self.patterns) + len(self.formats) < 2:
            return True
        leasts, mosts = zip((self.shortest, self.most), *map(lengths, self.all_patterns), strict=True)
        return bool(max(leasts) <= min(mosts))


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

    @property
    def capacity(self) -> float:
        """The most items that it can hold, since it must end before an item that has no value."""
        items = enumerate([*self.prefix, self.rest])
        return min(self.most, next((index for index, node in items if not node.forms), math.inf))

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
    sequences: list[list[str]]
    """The required names, in groups whose order is kept. Merged subschemas may each have their own group."""
    mixes_undeclared: bool = False
    """Whether undeclared properties may come before required ones."""

    def children(self) -> list[SchemaNode]:
        return [*self.members.values(), *self.unnamed()]

    def member(self, name: str) -> list[SchemaNode]:
        return [self.members[name]] if name in self.members else self.unnamed()

    @cached_property
    def has_escapes(self) -> bool:
        return any(map(ESCAPABLE.search, self.members))

    @cached_property
    def optional(self) -> list[str]:
        required = set(self.required)
        return [name for name, node in self.members.items() if node.forms and name not in required]

    @cached_property
    def tracked(self) -> list[str]:
        """The optional properties that the mask offers only once. A check rejects a repeat of any other."""
        return self.optional[: _PARAMETER_BITS - sum(len(names).bit_length() for names in self.sequences)]

    @property
    def declared_count(self) -> int:
        return len(self.required) + len(self.optional)

    @cached_property
    def capacity(self) -> float:
        is_open = any(node.forms for node in self.unnamed())
        return self.most if is_open else min(self.most, self.declared_count)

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


def reachable_forms(roots: Iterable[SchemaNode]) -> Iterator[Form]:
    reached = list(roots)
    seen = set(reached)
    for node in reached:
        yield from node.forms
        found = set(node.children()) - seen
        seen |= found
        reached += found


def is_quote(form: Form) -> bool:
    return isinstance(form, String) and QUOTE_FORMAT in form.formats


def positional(value: Fraction) -> bytes:
    """The number without an exponent."""
    return (str(value) if value.denominator == 1 else format(Decimal(repr(float(value))), "f")).encode()
