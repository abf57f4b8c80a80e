"""One branch of a schema in disjunctive normal form, and queries on its merged keywords."""

import math
from fractions import Fraction
from typing import Any, NamedTuple

import msgspec

from forkwright.grammar.schema.document import Keywords, Schema
from forkwright.grammar.work import WorkBudget

NUMBERS = frozenset({"integer", "fraction"})
KINDS = NUMBERS | {"null", "boolean", "string", "array", "object"}
"""JSON Schema's types, made disjoint: "number" is split into "integer" and "fraction"."""

_SMALL_RANGE = 128
_KIND_OF_CLASS = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}


class Implied(Keywords):
    """A subschema that analysis generated. It does not affect the order of an object's properties."""


class Bound(NamedTuple):
    value: float
    exclusive: bool = False


def kind_of(value: Any) -> str:
    return _KIND_OF_CLASS.get(type(value)) or ("fraction" if value % 1 else "integer")


def _as_int(value: Any) -> Any:
    """A whole float as an int, unless it is so large that its decimal spelling names another integer."""
    return int(value) if type(value) is float and Fraction(str(value)) == value else value


def kinds_named(types: str | list[str] | None) -> frozenset[str]:
    if types is None:
        return KINDS
    names = frozenset([types] if isinstance(types, str) else types)
    return (names | NUMBERS) - {"number"} if "number" in names else names


class Alternative(msgspec.Struct, frozen=True):
    """The values of the given `kinds` that satisfy each subschema in `atoms`, ignoring its combinators."""

    kinds: frozenset[str] = KINDS
    atoms: tuple[Keywords, ...] = ()
    values: list[Any] | None = None
    """If not None, the only values that the alternative allows, as from `enum`."""
    inexact: frozenset[str] = frozenset()
    """The kinds for which the alternative also allows invalid values, and so needs a check."""

    def as_inexact(self, kinds: frozenset[str] = KINDS) -> "Alternative":
        return Alternative(self.kinds, self.atoms, self.values, self.inexact | kinds)

    def each(self, keyword: str) -> list[Any]:
        """The keyword's value in each atom that sets it."""
        return [atom[keyword] for atom in self.atoms if keyword in atom]

    def counts(self, what: str) -> tuple[int, float]:
        """The tightest `min<what>` and `max<what>`, where `what` is "Length", "Items" or "Properties"."""
        return max(self.each(f"min{what}"), default=0), min(self.each(f"max{what}"), default=math.inf)

    def bounds(self) -> tuple[Bound, Bound]:
        lows = [*map(Bound, self.each("minimum")), *(Bound(x, True) for x in self.each("exclusiveMinimum"))]
        highs = [*map(Bound, self.each("maximum")), *(Bound(x, True) for x in self.each("exclusiveMaximum"))]
        return (
            max(lows, default=Bound(-math.inf)),
            min(highs, key=lambda bound: (bound.value, not bound.exclusive), default=Bound(math.inf)),
        )

    def multiple(self) -> Fraction | None:
        """The least common multiple of every `multipleOf`."""
        factors = [Fraction(str(factor)) for factor in self.each("multipleOf")]
        if not factors:
            return None
        return Fraction(
            math.lcm(*(f.numerator for f in factors)), math.gcd(*(f.denominator for f in factors))
        )

    def integers(self) -> tuple[float, float, int]:
        """The first and the last integer, either of which may be infinite, and the step between them."""
        low, high = self.bounds()
        step = (self.multiple() or 1).numerator
        first, last = low.value, high.value
        if first != -math.inf:
            first = -(-(math.floor(first) + 1 if low.exclusive else math.ceil(first)) // step) * step
        if last != math.inf:
            last = (math.ceil(last) - 1 if high.exclusive else math.floor(last)) // step * step
        return first, last, step

    def names_integer(self) -> bool:
        """Whether a `type` keyword rules out fractions."""
        return any("fraction" not in kinds_named(types) for types in self.each("type"))

    def listed(self, integers: bool) -> tuple[list[Any], frozenset[str]]:
        """Split into the values that are few enough to enumerate, and the remaining kinds.

        With `integers`, a small integer range is enumerated too.
        """
        if self.values is not None:
            return list(map(_as_int, self.values)) if self.names_integer() else self.values, frozenset()
        values: list[Any] = [None] * ("null" in self.kinds) + [True, False] * ("boolean" in self.kinds)
        kinds = self.kinds - {"null", "boolean"}
        if integers and kinds & NUMBERS == {"integer"}:
            first, last, step = self.integers()
            if first > -math.inf and last < first + step * _SMALL_RANGE:
                return [*values, *range(int(first), int(last) + 1, step)], kinds - NUMBERS
        return values, kinds

    def required(self) -> list[str]:
        return list(dict.fromkeys(name for names in self.each("required") for name in names))

    def names(self) -> list[str]:
        """The declared and required property names, in the order in which they are generated."""
        stated = [atom for atom in self.atoms if not isinstance(atom, Implied)]
        names = [name for atom in stated for name in atom.get("properties", ())]
        names += [name for atom in stated for name in atom.get("required", ())]
        names += [name for properties in self.each("properties") for name in properties]
        return list(dict.fromkeys(names + self.required()))

    def declarations(self) -> list[Keywords]:
        """The `properties` of each subschema that declares some."""
        stated = (atom for atom in self.atoms if not isinstance(atom, Implied))
        return [atom["properties"] for atom in stated if atom.get("properties")]

    def member(self, name: str, work: WorkBudget) -> list[Schema]:
        """The schemas that a property's value must meet."""
        terms = []
        for atom in self.atoms:
            own = [atom["properties"][name]] if name in atom.get("properties", ()) else []
            own += [
                child for key, child in atom.get("patternProperties", {}).items() if work.search(key, name)
            ]
            terms += own or [atom.get("additionalProperties", True)]
        return terms

    def item(self, index: int) -> list[Schema]:
        """The schemas that an array's item must meet."""
        return [
            atom["prefixItems"][index]
            if index < len(atom.get("prefixItems", ()))
            else atom.get("items", True)
            for atom in self.atoms
        ]
