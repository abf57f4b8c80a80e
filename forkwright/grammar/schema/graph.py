"""From shapes to the graph of forms, and which of its nodes need a check."""

import json
import math
from collections.abc import Iterable, Iterator
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

from forkwright.grammar.patterns import ANY_CHARACTER, Pattern
from forkwright.grammar.schema.document import Document, Schema, in_place
from forkwright.grammar.schema.forms import (
    EXACT_INTEGERS,
    Array,
    Form,
    Literals,
    Node,
    Number,
    Object,
    String,
)
from forkwright.grammar.schema.logic import Logic
from forkwright.grammar.schema.shapes import NUMBERS, Bound, Implied, Shape
from forkwright.grammar.schema.validation import FORMATS, Validator
from forkwright.grammar.work import Work
from forkwright.protocol.errors import GrammarError

MAX_SHORTEST_VALUE = 100_000
"""A value that needs more characters than this counts as impossible: it could never be finished."""

ARGUMENTS = Implied(type="object")
"""A tool's arguments are an object, which has undeclared properties only if its schema speaks of them."""

_SMALL_RANGE = 128


class Precision(NamedTuple):
    """What is put into masks. Less is tried when analysis takes too long or an engine refuses."""

    logic: bool = True
    separate_key_patterns: bool = True
    patterns_and_multiples: bool = True


class Graph:
    """`nodes` starts with the root. No form is left that has no finite value."""

    def __init__(
        self, document: Document, validator: Validator, work: Work, precision: Precision, also: Schema = True
    ) -> None:
        _refuse_loops(document)
        self.nodes: list[Node] = []
        self._document = document
        self._work = work
        self._precision = precision
        self._logic = Logic(document, validator, work, precision.logic)
        self._by_terms: dict[tuple[int, ...], Node] = {}
        self._unions: dict[tuple[int, ...], Schema] = {}
        self.root = self._node([document.root, also])
        for node in self.nodes:
            self._fill(node)
        self._find_costs()
        if self.root.cost == math.inf:
            raise self._why_empty()
        self._check_ambiguous_parents()

    def checked_root(self, trusted: bool) -> Node:
        """Unless the engine is `trusted` to enforce every keyword that it is given, every value is checked."""
        for node in self.nodes:
            node.checked |= not trusted
        return self.root

    def _node(self, terms: Iterable[Schema]) -> Node:
        self._work.spend(2)
        essence = self._logic.essence(terms)
        key = tuple(map(id, essence))
        if key not in self._by_terms:
            self._by_terms[key] = Node(essence)
            self.nodes.append(self._by_terms[key])
        return self._by_terms[key]

    def _fill(self, node: Node) -> None:
        values: list[Any] = []
        for shape in self._logic.shapes(*node.terms):
            self._work.spend(4)
            listed, kinds = self._listed(shape, node)
            values += listed
            node.forms += self._forms(shape, kinds, node)
        wide = [value for value in values if type(value) is int and abs(value) >= EXACT_INTEGERS]
        node.forms += [Number(True, Bound(value), Bound(value)) for value in wide]
        by_text = {json.dumps(value, ensure_ascii=False): value for value in values}
        for value in wide:
            by_text.pop(str(value), None)
        node.checked |= bool(wide)
        node.lists_containers = any(isinstance(value, list | dict) for value in values)
        if by_text:
            node.forms.append(Literals(list(by_text.values()), sorted(by_text, key=len)))

    def _listed(self, shape: Shape, node: Node) -> tuple[list[Any], frozenset[str]]:
        """The values that are few enough to list, and the kinds that are left."""
        if shape.values is not None:
            node.checked |= bool(shape.loose)
            return shape.values, frozenset()
        values: list[Any] = [None] * ("null" in shape.kinds) + [True, False] * ("boolean" in shape.kinds)
        kinds = shape.kinds - {"null", "boolean"}
        if "integer" in shape.loose and kinds & NUMBERS == {"integer"}:
            first, last, step = shape.integers()
            if first > -math.inf and last < first + step * _SMALL_RANGE:
                values += range(int(first), int(last) + 1, step)
                kinds -= NUMBERS
        node.checked |= bool(kinds & shape.loose)
        return [value for value in values if not shape.loose or self._logic.admits(node.terms, value)], kinds

    def _forms(self, shape: Shape, kinds: frozenset[str], node: Node) -> Iterator[Form]:
        if kinds & NUMBERS:
            yield self._number(shape, node)
        if "string" in kinds:
            yield self._string(shape, node)
        if "array" in kinds:
            yield self._array(shape, node)
        if "object" in kinds:
            yield self._object(shape, node)

    def _number(self, shape: Shape, node: Node) -> Number:
        multiple = shape.multiple()
        if "fraction" in shape.kinds:
            form = Number(False, *shape.bounds(), multiple)
            # Digits that are within bounds may not be once they are rounded to a float.
            node.checked |= (
                form.low.value > -math.inf or form.high.value < math.inf or "integer" not in shape.kinds
            )
        else:
            first, last, _step = shape.integers()
            form = Number(True, Bound(first), Bound(last), multiple)
        node.checked |= multiple is not None or form.is_wide()
        if not self._precision.patterns_and_multiples:
            form.multiple = None
        return form

    def _string(self, shape: Shape, node: Node) -> String:
        patterns = [self._document.patterns[pattern] for pattern in dict.fromkeys(shape.each("pattern"))]
        formats = [name for name in dict.fromkeys(shape.each("format")) if name in FORMATS.checkers]
        node.checked |= bool(formats) or not all(pattern.exact for pattern in patterns)
        if patterns and not self._precision.patterns_and_multiples:
            node.checked, patterns = True, []
        return String(*shape.counts("Length"), patterns, formats)

    def _array(self, shape: Shape, node: Node) -> Array:
        length = max(map(len, shape.each("prefixItems")), default=0)
        *prefix, rest = [self._node(shape.item(index)) for index in range(length + 1)]
        least, most = shape.counts("Items")
        unique = any(shape.each("uniqueItems"))
        containing = [atom for atom in shape.atoms if "contains" in atom]
        wanted = [self._node([*rest.terms, atom["contains"]]) for atom in containing]
        least = max([least, *(atom.get("minContains", 1) for atom in containing)])
        if unique and not prefix and (choices := self._choices(rest.terms)) is not None:
            most = min(most, len(choices))
        node.checked |= unique or bool(containing)
        return Array(prefix, rest if least <= most else self._node([False]), least, most, unique, wanted)

    def _object(self, shape: Shape, node: Node) -> Object:
        name_terms = list(self._logic.essence(shape.each("propertyNames")))
        choices = self._choices(name_terms) if name_terms else None
        members = {
            name: self._node(
                shape.member(name, self._work) if self._logic.admits(name_terms, name) else [False]
            )
            for name in [*shape.names(), *(name for name in choices or () if isinstance(name, str))]
        }
        is_open = choices is None and not _takes_only_declared(shape)
        rest = self._node(shape.each("additionalProperties") if is_open else [False])
        patterned = self._patterned(shape, node) if choices is None else []
        if name_terms and choices is None:
            node.checked = True
            if not (patterned or (members and rest.terms)) and (pattern := self._name_pattern(name_terms)):
                patterned, rest = [(pattern, rest)], self._node([False])
        if patterned and not self._precision.patterns_and_multiples:
            node.checked, patterned, rest = True, [], self._union([rest, *(child for _, child in patterned)])
        least, most = shape.counts("Properties")
        required = shape.required()
        node.checked |= least > len(required) or most < math.inf
        return Object(members, required, patterned, rest, least, most, name_terms)

    def _patterned(self, shape: Shape, node: Node) -> list[tuple[Pattern, Node]]:
        holders = [atom for atom in shape.atoms if atom.get("patternProperties")]
        if not holders:
            return []
        others = [a.get("additionalProperties", True) for a in shape.atoms if not a.get("patternProperties")]
        terms: dict[str, list[Schema]] = {}
        for atom in holders:
            for pattern, child in atom["patternProperties"].items():
                terms.setdefault(pattern, []).append(child)
        pairs = [(self._document.patterns[key], self._node(own + others)) for key, own in terms.items()]
        rest = self._node(shape.each("additionalProperties"))
        # A name that a narrowed class leaves out, or a widened pattern takes in, would get the wrong value.
        doubtful = False not in rest.terms and any("\\" in key or "$" in key for key in terms)
        node.checked |= doubtful or len(holders) > 1 or not all(pattern.exact for pattern, _ in pairs)
        pairs = [
            (pattern, child if pattern.exact else self._union([child, rest])) for pattern, child in pairs
        ]
        if len(pairs) == 1 or self._precision.separate_key_patterns:
            return pairs
        node.checked = True
        either = Pattern(f"(?:{'|'.join(pattern.text for pattern, _ in pairs)})", pairs[0][0].example)
        return [(either, self._union([child for _, child in pairs]))]

    def _name_pattern(self, terms: list[Schema]) -> Pattern | None:
        shapes = [shape for shape in self._logic.shapes(*terms) if "string" in shape.kinds]
        if len(shapes) != 1:
            return None
        if patterns := shapes[0].each("pattern"):
            return self._document.patterns[patterns[0]]
        least, most = shapes[0].counts("Length")
        return Pattern(f"{ANY_CHARACTER}{{{least},{most if most < 2**31 else ''}}}", "a" * min(least, 256))

    def _choices(self, terms: Iterable[Schema]) -> list[Any] | None:
        """Every value that meets the terms, if they are listed."""
        shapes = self._logic.shapes(*terms)
        if any(shape.values is None for shape in shapes):
            return None
        return [value for shape in shapes for value in shape.values or ()]

    def _union(self, nodes: list[Node]) -> Node:
        union = {"anyOf": [{"allOf": list(node.terms)} for node in nodes]}
        return self._node([self._unions.setdefault(tuple(map(id, nodes)), union)])

    def _find_costs(self) -> None:
        """Costs only fall, from infinity, so a value that could only nest for ever keeps none."""
        changed = True
        while changed:
            self._work.spend(len(self.nodes))
            changed = False
            for node in reversed(self.nodes):
                cost = min((form.cost() for form in node.forms), default=math.inf)
                if cost < min(node.cost, MAX_SHORTEST_VALUE):
                    node.cost, changed = cost, True
        for node in self.nodes:
            node.forms = sorted(
                (f for f in node.forms if f.cost() < MAX_SHORTEST_VALUE), key=lambda form: form.cost()
            )

    def _check_ambiguous_parents(self) -> None:
        """A part may pass its check for one form while the text follows another, so the whole is checked."""
        parents: dict[Node, set[Node]] = {node: set() for node in self.nodes}
        for node in self.nodes:
            for child in node.children():
                parents[child].add(node)
        above: set[Node] = set()
        pending = [node for node in self.nodes if node.checked]
        while pending:
            found = parents[pending.pop()] - above
            above |= found
            pending += found
        for node in above:
            kinds = [type(form) for form in node.forms]
            node.checked |= any(isinstance(form, Object) and form.patterned for form in node.forms)
            node.checked |= kinds.count(Object) > 1 or kinds.count(Array) > 1 or node.lists_containers

    def _why_empty(self) -> GrammarError:
        """Blames the innermost required value that cannot exist, and the keyword that first makes it so."""
        schema, seen = self._document.root, set()
        while isinstance(schema, dict) and id(schema) not in seen:
            seen.add(id(schema))
            parts = [schema.get("properties", {}).get(name, True) for name in schema.get("required", ())]
            parts += [self._document.targets[schema["$ref"]]] if "$ref" in schema else []
            parts += [schema.get("items", True)] if schema.get("minItems") else []
            empty = (p for p in parts if isinstance(p, dict) and id(p) not in seen and self._is_empty(p))
            schema = next(empty, schema)
        if isinstance(schema, bool):
            return GrammarError("the schema admits no value", pointer="")
        keywords = list(schema)
        starts = ({key: schema[key] for key in keywords[: count + 1]} for count in range(len(keywords)))
        culprit = next((list(start)[-1] for start in starts if not self._logic.shapes(start)), keywords[-1])
        return self._document.error(
            schema, culprit, f"admits no value of under {MAX_SHORTEST_VALUE} characters"
        )

    def _is_empty(self, schema: Schema) -> bool:
        known = self._by_terms.get(tuple(map(id, self._logic.essence([schema]))))
        return known.cost == math.inf if known else not self._logic.shapes(schema)


def _takes_only_declared(shape: Shape) -> bool:
    if not any(atom is ARGUMENTS for atom in shape.atoms):
        return False
    if shape.each("additionalProperties") or shape.each("propertyNames"):
        return False
    # A loose shape may have lost the very subschemas that declare its properties.
    is_declared = bool(shape.each("properties")) or "object" not in shape.loose
    return is_declared and shape.counts("Properties")[0] <= len(shape.names())


def _refuse_loops(document: Document) -> None:
    """A reference that comes back to itself on the same value can never be validated."""
    reached: dict[str, list[str]] = {}
    holders: dict[str, Schema] = {}
    for name, target in document.targets.items():
        family = [target]
        for schema in family:
            if isinstance(schema, dict):
                family += [child for key, child in in_place(schema, document.targets) if key != "$ref"]
                if "$ref" in schema:
                    reached.setdefault(name, []).append(schema["$ref"])
                    holders[name] = schema
    try:
        TopologicalSorter(reached).prepare()
    except CycleError as error:
        raise document.error(holders[error.args[1][0]], "$ref", "leads back to itself") from None
