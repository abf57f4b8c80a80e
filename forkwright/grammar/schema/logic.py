"""Combinators, multiplied out into flat alternatives.

Every step keeps all the valid values. Where a step would multiply too far, or has no flat form, it keeps
invalid ones too and marks the shape as loose, which is what asks for a check.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from forkwright.grammar.schema.alternatives import KINDS, Alternative, Implied, kind_of, kinds_named
from forkwright.grammar.schema.document import Document, Keywords, Schema, in_place
from forkwright.grammar.schema.negation import ARRAY, OBJECT, breaches, implied
from forkwright.grammar.schema.validation import Validator
from forkwright.grammar.work import WorkBudget

MAX_ALTERNATIVES = 32
"""A product may have this many, or as many as its larger factor. A parser follows all of them at once."""

_PROBING_DEPTH = 3
_CONDITIONS = {"not", "if", "dependentRequired", "dependentSchemas"}
_IN_PLACE = _CONDITIONS | {"$ref", "allOf", "anyOf", "oneOf", "unevaluatedItems", "unevaluatedProperties"}


class Logic:
    """Unless it is `precise`, it negates nothing and validates nothing, which takes far less work."""

    def __init__(self, document: Document, validator: Validator, work: WorkBudget, precise: bool) -> None:
        self._document = document
        self._validator = validator
        self._work = work
        self._precise = precise
        self._shapes: dict[tuple[int, ...], tuple[Sequence[Schema], list[Alternative]]] = {}
        self._negations: dict[int, Keywords] = {}
        self._open: set[int] = set()
        self._probing = 0

    def essence(self, terms: Iterable[Schema]) -> tuple[Schema, ...]:
        """The terms that say something, each once, so that a recursive schema comes back to the same ones."""
        distinct = {}
        for term in terms:
            while isinstance(term, dict) and term.keys() == {"$ref"}:
                term = self._document.targets[term["$ref"]]
            if term is not True and term != {}:
                distinct[id(term)] = term
        return tuple(distinct.values())

    def shapes(self, *terms: Schema) -> list[Alternative]:
        """The alternatives of a value that meets all the terms."""
        terms = self.essence(terms)
        key = tuple(map(id, terms))
        if key not in self._shapes:
            if len(terms) == 1:
                shapes = self._expand(terms[0])
            else:
                shapes = (
                    self._product(self.shapes(*terms[:-1]), self.shapes(terms[-1]))
                    if terms
                    else [Alternative()]
                )
            self._shapes[key] = terms, shapes  # Holding the terms keeps their ids from being used again.
        return self._shapes[key][1]

    def admits(self, terms: Iterable[Schema], value: Any) -> bool:
        return not any(self._validator.complaint(term, value, self._work) for term in terms)

    def _expand(self, schema: Schema) -> list[Alternative]:
        if isinstance(schema, bool):
            return [Alternative()] if schema else []
        self._work.spend(2)
        own = Alternative(kinds_named(schema.get("type")), (schema,))
        if "enum" in schema:
            values = Alternative(values=schema["enum"])
            return self._viable(self._select(values, own, [{k: v for k, v in schema.items() if k != "enum"}]))
        if id(schema) in self._open:
            return [own.loosened()]
        self._open.add(id(schema))
        shapes = self._apply_conditions(self._apply_combinators(self._viable(own), schema), schema)
        self._open.remove(id(schema))
        return shapes

    def _apply_combinators(self, shapes: list[Alternative], schema: Keywords) -> list[Alternative]:
        # Properties are written in the order in which the schema first mentions them.
        before = schema if "properties" in schema else None
        for keyword, value in schema.items():
            if keyword == "properties":
                before = None
            elif keyword == "$ref":
                shapes = self._product(shapes, self.shapes(self._document.targets[value]), before)
            elif keyword == "allOf":
                for child in value:
                    shapes = self._product(shapes, self.shapes(child), before)
            elif keyword == "anyOf":
                shapes = self._product(shapes, self._union(value), before)
            elif keyword == "oneOf":
                shapes = self._exactly_one(shapes, value, before)
        return shapes

    def _apply_conditions(self, shapes: list[Alternative], schema: Keywords) -> list[Alternative]:
        for keyword in ("unevaluatedProperties", "unevaluatedItems"):
            if keyword in schema:
                shapes = self._product(shapes, [self._unevaluated(schema, keyword)])
        if not self._precise:
            return _loosened(shapes) if _CONDITIONS & schema.keys() else shapes
        if "not" in schema:
            shapes = self._without(shapes, schema["not"])
        if "if" in schema:
            held = self._product(shapes, self.shapes(schema["if"], schema.get("then", True)))
            unmet = self._without(self._product(shapes, self._mention(schema["if"])), schema["if"])
            failed = self._product(unmet, self.shapes(schema.get("else", True)))
            shapes = _bounded(held + failed, shapes)
        for name, needs in schema.get("dependentRequired", {}).items():
            shapes = self._if_present(shapes, name, [implied(OBJECT, required=needs)])
        for name, child in schema.get("dependentSchemas", {}).items():
            shapes = self._if_present(shapes, name, self.shapes(child))
        return shapes

    def _mention(self, schema: Schema) -> list[Alternative]:
        """Gives a condition's properties the same place in the order whether it holds or not."""
        names = [name for shape in self.shapes(schema) if shape.values is None for name in shape.names()]
        return [Alternative(atoms=({"properties": dict.fromkeys(names, True)},) if names else ())]

    def _if_present(self, shapes: list[Alternative], name: str, then: list[Alternative]) -> list[Alternative]:
        if not any(name in shape.names() for shape in shapes):
            # Masks would give the property a place in the order, where the schema gives it none.
            return [shape.loosened(OBJECT) for shape in shapes]
        present = self._product([implied(OBJECT, required=[name])], then)
        return self._product(shapes, [implied(KINDS, properties={name: False}), *present])

    def _exactly_one(
        self, shapes: list[Alternative], branches: list[Schema], before: Keywords | None
    ) -> list[Alternative]:
        if not self._precise:
            return _loosened(self._product(shapes, self._union(branches), before))
        parts = [self._product(shapes, self.shapes(branch), before) for branch in branches]
        results = []
        for index, part in enumerate(parts):
            for other in branches[:index] + branches[index + 1 :]:
                part = self._without(part, other)
            results += part
        return _bounded(results, [shape for part in parts for shape in part])

    def _without(self, shapes: list[Alternative], schema: Schema) -> list[Alternative]:
        """Listed values are left alone: they have been validated by the schema that asks for this."""
        results = []
        for shape in shapes:
            if shape.values is None and self._product([_plain(shape)], self.shapes(schema)):
                results += self._product([shape], self._complement(schema))
            else:
                results.append(shape)
        return _bounded(results, shapes)

    def _complement(self, schema: Schema) -> list[Alternative]:
        if isinstance(schema, bool):
            return [] if schema else [Alternative()]
        shapes = [*breaches(schema, self._negate), *self._combinator_breaches(schema)]
        self._work.spend(1 + len(shapes))
        # A shape with no keywords already holds every other shape of its kinds.
        covered = frozenset[str]().union(*(s.kinds for s in shapes if not s.atoms and s.values is None))
        return [shape for shape in shapes if not (shape.atoms and shape.kinds <= covered)]

    def _combinator_breaches(self, schema: Keywords) -> Iterator[Alternative]:
        for keyword, child in in_place(schema, self._document.targets):
            if keyword in ("$ref", "allOf"):
                yield from self._complement(child)
            elif keyword == "not":
                yield from self.shapes(child)
        if "anyOf" in schema:
            yield from self.shapes(*map(self._negate, schema["anyOf"]))
        if schema.keys() & {"oneOf", "if", "dependentSchemas"}:
            yield Alternative(loose=KINDS)

    def _negate(self, schema: Schema) -> Schema:
        if isinstance(schema, bool):
            return not schema
        return self._negations.setdefault(id(schema), Implied({"not": schema}))

    def _unevaluated(self, schema: Keywords, keyword: str) -> Alternative:
        """What no subschema could evaluate is surely unevaluated."""
        family, certain = [schema], True
        for member in family:
            for reached_by, child in in_place(member, self._document.targets):
                self._work.spend(1 + len(family) // 16)
                certain &= reached_by in ("$ref", "allOf")
                if isinstance(child, dict) and not any(child is known for known in family):
                    family.append(child)
        all_of, nested = Alternative(atoms=tuple(family)), any(keyword in member for member in family[1:])
        if keyword == "unevaluatedItems":
            prefix = [True] * max(map(len, all_of.each("prefixItems")), default=0)
            kinds, shape = ARRAY, implied(KINDS, prefixItems=prefix, items=schema[keyword])
            takes_all = all_of.each("items") or all_of.each("contains")
        else:
            known = {
                group: {name: True for names in all_of.each(group) for name in names}
                for group in ("properties", "patternProperties")
            }
            kinds, shape = OBJECT, implied(KINDS, **known, additionalProperties=schema[keyword])
            takes_all = all_of.each("additionalProperties")
        if takes_all or nested:
            return Alternative(loose=kinds)
        return shape if certain else shape.loosened(kinds)

    def _union(self, branches: list[Schema]) -> list[Alternative]:
        return list({id(shape): shape for branch in branches for shape in self.shapes(branch)}.values())

    def _product(
        self, left: list[Alternative], right: list[Alternative], before: Keywords | None = None
    ) -> list[Alternative]:
        limit = max(MAX_ALTERNATIVES, len(left), len(right))
        results: list[Alternative] = []
        for one in left:
            results += [shape for other in right for shape in self._meet(one, other, before)]
            if len(results) > limit:
                return _loosened(left)
        return results

    def _meet(self, one: Alternative, other: Alternative, before: Keywords | None) -> list[Alternative]:
        self._work.spend(1 + len(one.atoms) // 4)
        if not one.kinds & other.kinds:
            return []
        if one.values is not None or other.values is not None:
            listed, filtering = (one, other) if one.values is not None else (other, one)
            return self._viable(self._select(listed, filtering, filtering.atoms))
        known = {id(atom): index for index, atom in enumerate(one.atoms)}
        cut = known.get(id(before), len(one.atoms))
        atoms = (*one.atoms[:cut], *(atom for atom in other.atoms if id(atom) not in known), *one.atoms[cut:])
        return self._viable(Alternative(one.kinds & other.kinds, atoms, None, one.loose | other.loose))

    def _select(self, listed: Alternative, other: Alternative, atoms: Sequence[Keywords]) -> Alternative:
        """The listed values that are also `other`'s."""
        values = [value for value in listed.values or () if kind_of(value) in other.kinds]
        self._work.spend(len(values) // 8)
        tests = [atom for atom in atoms if atom.keys() - {"type"}]
        loose = listed.loose
        if self._precise:
            values = [value for value in values if self.admits(tests, value)]
        elif tests:
            loose = KINDS
        return Alternative(frozenset(map(kind_of, values)), listed.atoms + other.atoms, values, loose)

    def _viable(self, shape: Alternative) -> list[Alternative]:
        """The shape without the kinds that it plainly cannot hold, if any is left."""
        if shape.values is not None:
            return [shape] if shape.values else []
        self._work.spend(len(shape.atoms))
        kinds = frozenset(kind for kind in shape.kinds if self._may_hold(shape, kind))
        return [Alternative(kinds, shape.atoms, None, shape.loose)] if kinds else []

    def _may_hold(self, shape: Alternative, kind: str) -> bool:
        if kind == "integer":
            first, last, _step = shape.integers()
            return first <= last
        if kind == "fraction":
            low, high = shape.bounds()
            return low.value < high.value or (low == high == (low.value, False) and low.value % 1 != 0)
        if kind in ("null", "boolean"):
            return True
        least, most = shape.counts({"string": "Length", "array": "Items", "object": "Properties"}[kind])
        required = shape.required() if kind == "object" else []
        return max(least, len(required)) <= most and all(self._may_have(shape, name) for name in required)

    def _may_have(self, shape: Alternative, name: str) -> bool:
        """Only a clash between atoms is worth a look inside: it is what tells alternatives apart."""
        self._work.spend()
        terms = self.essence(shape.member(name, self._work))
        if False in terms:
            return False
        if len(terms) < 2 or self._probing >= _PROBING_DEPTH or any(id(term) in self._open for term in terms):
            return True
        self._probing += 1
        shapes = self.shapes(*terms)
        self._probing -= 1
        return bool(shapes)


def _plain(shape: Alternative) -> Alternative:
    """Listed values are validated by whole atoms, and so by the very condition that is being worked out."""
    atoms = tuple({key: value for key, value in atom.items() if key not in _IN_PLACE} for atom in shape.atoms)
    return Alternative(shape.kinds, atoms)


def _loosened(shapes: list[Alternative]) -> list[Alternative]:
    return [shape.loosened() for shape in shapes]


def _bounded(shapes: list[Alternative], wider: list[Alternative]) -> list[Alternative]:
    return shapes if len(shapes) <= max(MAX_ALTERNATIVES, len(wider)) else _loosened(wider)
