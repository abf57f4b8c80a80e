"""Expands a schema's combinators into a flat list of alternatives (disjunctive normal form).

No step loses a valid value. If a step would produce too many alternatives, or has no flat form, it keeps some
invalid values too and marks the alternative as inexact, so that its values are checked.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from forkwright.grammar.schema.alternatives import KINDS, Alternative, Implied, kind_of, kinds_named
from forkwright.grammar.schema.document import Document, Keywords, Schema, in_place
from forkwright.grammar.schema.negation import ARRAY, OBJECT, implied, negate_keywords
from forkwright.grammar.schema.validation import Validator
from forkwright.grammar.work import WorkBudget

MAX_ALTERNATIVES = 32
"""The limit on a product's alternatives, unless a factor has more. The parser tracks all of them at once."""

_PROBING_DEPTH = 3
_CONDITIONS = {"not", "if", "dependentRequired", "dependentSchemas"}
_IN_PLACE = _CONDITIONS | {"$ref", "allOf", "anyOf", "oneOf", "unevaluatedItems", "unevaluatedProperties"}


class Logic:
    """Expands schemas, with caching. Unless `precise`, it skips negation and validation, which are slow."""

    def __init__(self, document: Document, validator: Validator, work: WorkBudget, precise: bool) -> None:
        self._document = document
        self._validator = validator
        self._work = work
        self._precise = precise
        self._alternatives: dict[tuple[int, ...], tuple[Sequence[Schema], list[Alternative]]] = {}
        self._negations: dict[int, Keywords] = {}
        self._expanding: set[int] = set()
        self._probing = 0

    def simplify(self, terms: Iterable[Schema]) -> tuple[Schema, ...]:
        """Follow bare references, and drop duplicate and always-true terms.

        A recursive schema then maps to the same terms at every depth, so its graph is finite.
        """
        distinct = {}
        for term in terms:
            while isinstance(term, dict) and term.keys() == {"$ref"}:
                term = self._document.targets[term["$ref"]]
            if term is not True and term != {}:
                distinct[id(term)] = term
        return tuple(distinct.values())

    def alternatives(self, *terms: Schema) -> list[Alternative]:
        """The alternatives of a value that meets all the terms."""
        terms = self.simplify(terms)
        key = tuple(map(id, terms))
        if key not in self._alternatives:
            if len(terms) == 1:
                alternatives = self._expand(terms[0])
            else:
                alternatives = (
                    self._product(self.alternatives(*terms[:-1]), self.alternatives(terms[-1]))
                    if terms
                    else [Alternative()]
                )
            self._alternatives[key] = terms, alternatives  # Keep the terms alive, so their ids stay unique.
        return self._alternatives[key][1]

    def admits(self, terms: Iterable[Schema], value: Any) -> bool:
        return not any(self._validator.first_error(term, value, self._work) for term in terms)

    def _expand(self, schema: Schema) -> list[Alternative]:
        if isinstance(schema, bool):
            return [Alternative()] if schema else []
        self._work.spend(2)
        own = Alternative(kinds_named(schema.get("type")), (schema,))
        if "enum" in schema:
            values = Alternative(values=schema["enum"])
            return self._viable(self._select(values, own, [{k: v for k, v in schema.items() if k != "enum"}]))
        if id(schema) in self._expanding:
            return [own.as_inexact()]
        self._expanding.add(id(schema))
        alternatives = self._apply_conditions(self._apply_combinators(self._viable(own), schema), schema)
        self._expanding.remove(id(schema))
        return alternatives

    def _apply_combinators(self, alternatives: list[Alternative], schema: Keywords) -> list[Alternative]:
        # Properties are written in the order in which the schema first mentions them.
        before = schema if "properties" in schema else None
        for keyword, value in schema.items():
            if keyword == "properties":
                before = None
            elif keyword == "$ref":
                target = self._document.targets[value]
                alternatives = self._product(alternatives, self.alternatives(target), before)
            elif keyword == "allOf":
                for child in value:
                    alternatives = self._product(alternatives, self.alternatives(child), before)
            elif keyword == "anyOf":
                alternatives = self._product(alternatives, self._union(value), before)
            elif keyword == "oneOf":
                alternatives = self._exactly_one(alternatives, value, before)
        return alternatives

    def _apply_conditions(self, alternatives: list[Alternative], schema: Keywords) -> list[Alternative]:
        for keyword in ("unevaluatedProperties", "unevaluatedItems"):
            if keyword in schema:
                alternatives = self._product(alternatives, [self._unevaluated(schema, keyword)])
        if not self._precise:
            return _as_inexact(alternatives) if _CONDITIONS & schema.keys() else alternatives
        if "not" in schema:
            alternatives = self._subtract(alternatives, schema["not"])
        if "if" in schema:
            met = self._product(alternatives, self.alternatives(schema["if"], schema.get("then", True)))
            declared = self._product(alternatives, self._declare_properties(schema["if"]))
            unmet = self._subtract(declared, schema["if"])
            failed = self._product(unmet, self.alternatives(schema.get("else", True)))
            alternatives = _bounded(met + failed, alternatives)
        for name, needs in schema.get("dependentRequired", {}).items():
            alternatives = self._if_present(alternatives, name, [implied(OBJECT, required=needs)])
        for name, child in schema.get("dependentSchemas", {}).items():
            alternatives = self._if_present(alternatives, name, self.alternatives(child))
        return alternatives

    def _declare_properties(self, schema: Schema) -> list[Alternative]:
        """Declare a condition's properties, so that their order is the same whether it holds or not."""
        names = [name for one in self.alternatives(schema) if one.values is None for name in one.names()]
        return [Alternative(atoms=({"properties": dict.fromkeys(names, True)},) if names else ())]

    def _if_present(
        self, alternatives: list[Alternative], name: str, then: list[Alternative]
    ) -> list[Alternative]:
        if not any(name in alternative.names() for alternative in alternatives):
            # Masking this would fix the position of an undeclared property, so check it instead.
            return [alternative.as_inexact(OBJECT) for alternative in alternatives]
        present = self._product([implied(OBJECT, required=[name])], then)
        return self._product(alternatives, [implied(KINDS, properties={name: False}), *present])

    def _exactly_one(
        self, alternatives: list[Alternative], branches: list[Schema], before: Keywords | None
    ) -> list[Alternative]:
        if not self._precise:
            return _as_inexact(self._product(alternatives, self._union(branches), before))
        parts = [self._product(alternatives, self.alternatives(branch), before) for branch in branches]
        results = []
        for index, part in enumerate(parts):
            for other in branches[:index] + branches[index + 1 :]:
                part = self._subtract(part, other)
            results += part
        return _bounded(results, [alternative for part in parts for alternative in part])

    def _subtract(self, alternatives: list[Alternative], schema: Schema) -> list[Alternative]:
        """Subtract `schema` from each alternative. Enumerated values were already validated, so they stay."""
        results = []
        for one in alternatives:
            if one.values is None and self._product([_without_combinators(one)], self.alternatives(schema)):
                results += self._product([one], self._complement(schema))
            else:
                results.append(one)
        return _bounded(results, alternatives)

    def _complement(self, schema: Schema) -> list[Alternative]:
        if isinstance(schema, bool):
            return [] if schema else [Alternative()]
        alternatives = [*negate_keywords(schema, self._negate), *self._negate_combinators(schema)]
        self._work.spend(1 + len(alternatives))
        # An alternative with no keywords subsumes all others of its kinds.
        covered = frozenset[str]().union(*(a.kinds for a in alternatives if not a.atoms and a.values is None))
        return [one for one in alternatives if not (one.atoms and one.kinds <= covered)]

    def _negate_combinators(self, schema: Keywords) -> Iterator[Alternative]:
        for keyword, child in in_place(schema, self._document.targets):
            if keyword in ("$ref", "allOf"):
                yield from self._complement(child)
            elif keyword == "not":
                yield from self.alternatives(child)
        if "anyOf" in schema:
            yield from self.alternatives(*map(self._negate, schema["anyOf"]))
        if schema.keys() & {"oneOf", "if", "dependentSchemas"}:
            yield Alternative(inexact=KINDS)

    def _negate(self, schema: Schema) -> Schema:
        if isinstance(schema, bool):
            return not schema
        return self._negations.setdefault(id(schema), Implied({"not": schema}))

    def _unevaluated(self, schema: Keywords, keyword: str) -> Alternative:
        """Approximate an `unevaluated*` keyword by applying it to what no subschema could evaluate."""
        subschemas, certain = [schema], True
        for member in subschemas:
            for reached_by, child in in_place(member, self._document.targets):
                self._work.spend(1 + len(subschemas) // 16)
                certain &= reached_by in ("$ref", "allOf")
                if isinstance(child, dict) and not any(child is known for known in subschemas):
                    subschemas.append(child)
        all_of = Alternative(atoms=tuple(subschemas))
        nested = any(keyword in member for member in subschemas[1:])
        if keyword == "unevaluatedItems":
            prefix = [True] * max(map(len, all_of.each("prefixItems")), default=0)
            kinds, alternative = ARRAY, implied(KINDS, prefixItems=prefix, items=schema[keyword])
            takes_all = all_of.each("items") or all_of.each("contains")
        else:
            known = {
                group: {name: True for names in all_of.each(group) for name in names}
                for group in ("properties", "patternProperties")
            }
            kinds, alternative = OBJECT, implied(KINDS, **known, additionalProperties=schema[keyword])
            takes_all = all_of.each("additionalProperties")
        if takes_all or nested:
            return Alternative(inexact=kinds)
        return alternative if certain else alternative.as_inexact(kinds)

    def _union(self, branches: list[Schema]) -> list[Alternative]:
        return list({id(one): one for branch in branches for one in self.alternatives(branch)}.values())

    def _product(
        self, left: list[Alternative], right: list[Alternative], before: Keywords | None = None
    ) -> list[Alternative]:
        """Intersect two unions. If the result is too large, return `left` marked as inexact."""
        limit = max(MAX_ALTERNATIVES, len(left), len(right))
        results: list[Alternative] = []
        for one in left:
            results += [alternative for other in right for alternative in self._intersect(one, other, before)]
            if len(results) > limit:
                return _as_inexact(left)
        return results

    def _intersect(self, one: Alternative, other: Alternative, before: Keywords | None) -> list[Alternative]:
        self._work.spend(1 + len(one.atoms) // 4)
        if not one.kinds & other.kinds:
            return []
        if one.values is not None or other.values is not None:
            listed, filtering = (one, other) if one.values is not None else (other, one)
            return self._viable(self._select(listed, filtering, filtering.atoms))
        known = {id(atom): index for index, atom in enumerate(one.atoms)}
        cut = known.get(id(before), len(one.atoms))
        atoms = (*one.atoms[:cut], *(atom for atom in other.atoms if id(atom) not in known), *one.atoms[cut:])
        return self._viable(Alternative(one.kinds & other.kinds, atoms, None, one.inexact | other.inexact))

    def _select(self, listed: Alternative, other: Alternative, atoms: Sequence[Keywords]) -> Alternative:
        """The enumerated values of `listed` that also satisfy `other`."""
        values = [value for value in listed.values or () if kind_of(value) in other.kinds]
        self._work.spend(len(values) // 8)
        tests = [atom for atom in atoms if atom.keys() - {"type"}]
        inexact = listed.inexact
        if self._precise:
            values = [value for value in values if self.admits(tests, value)]
        elif tests:
            inexact = KINDS
        return Alternative(frozenset(map(kind_of, values)), listed.atoms + other.atoms, values, inexact)

    def _viable(self, alternative: Alternative) -> list[Alternative]:
        """Drop the kinds that clearly have no value. The list is empty if no kind remains."""
        if alternative.values is not None:
            return [alternative] if alternative.values else []
        self._work.spend(len(alternative.atoms))
        kinds = frozenset(kind for kind in alternative.kinds if self._may_hold(alternative, kind))
        return [Alternative(kinds, alternative.atoms, None, alternative.inexact)] if kinds else []

    def _may_hold(self, alternative: Alternative, kind: str) -> bool:
        if kind == "integer":
            first, last, _step = alternative.integers()
            return first <= last
        if kind == "fraction":
            low, high = alternative.bounds()
            return low.value < high.value or (low == high == (low.value, False) and low.value % 1 != 0)
        if kind in ("null", "boolean"):
            return True
        least, most = alternative.counts({"string": "Length", "array": "Items", "object": "Properties"}[kind])
        required = alternative.required() if kind == "object" else []
        return max(least, len(required)) <= most and all(
            self._may_have(alternative, name) for name in required
        )

    def _may_have(self, alternative: Alternative, name: str) -> bool:
        """Whether a required property may have a value.

        Its subschemas are expanded only if several apply, since a conflict between them is what rules out an
        alternative.
        """
        self._work.spend()
        terms = self.simplify(alternative.member(name, self._work))
        if False in terms:
            return False
        if (
            len(terms) < 2
            or self._probing >= _PROBING_DEPTH
            or any(id(term) in self._expanding for term in terms)
        ):
            return True
        self._probing += 1
        alternatives = self.alternatives(*terms)
        self._probing -= 1
        return bool(alternatives)


def _without_combinators(alternative: Alternative) -> Alternative:
    """Strip combinators from the atoms, or enum values would be validated by the condition being expanded."""
    atoms = tuple(
        {key: value for key, value in atom.items() if key not in _IN_PLACE} for atom in alternative.atoms
    )
    return Alternative(alternative.kinds, atoms)


def _as_inexact(alternatives: list[Alternative]) -> list[Alternative]:
    return [alternative.as_inexact() for alternative in alternatives]


def _bounded(alternatives: list[Alternative], wider: list[Alternative]) -> list[Alternative]:
    return alternatives if len(alternatives) <= max(MAX_ALTERNATIVES, len(wider)) else _as_inexact(wider)
