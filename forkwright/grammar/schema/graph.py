"""From shapes to the graph of forms, and which of its nodes need a check."""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from forkwright.grammar.schema import passes
from forkwright.grammar.schema.alternatives import NUMBERS, Alternative, Bound
from forkwright.grammar.schema.document import Schema
from forkwright.grammar.schema.formats import KNOWN_FORMATS
from forkwright.grammar.schema.forms import EXACT_INTEGERS, Array, Form, Literals, Number, SchemaNode, String
from forkwright.grammar.schema.nodes import Nodes
from forkwright.grammar.schema.objects import object_form

_SHORT_ARRAY = 16


class Graph:
    """The values that meet a document and `also` another schema. Every form has a finite value."""

    def __init__(self, nodes: Nodes, also: Schema = True) -> None:
        passes.refuse_loops(nodes.document)
        self._nodes = nodes
        self.root = nodes.of([nodes.document.root, also])
        for node in nodes.made:
            self._fill(node)
        passes.find_costs(nodes)
        if self.root.cost == math.inf:
            raise passes.why_empty(nodes)
        passes.check_ambiguous_parents(nodes)

    def checked_root(self, trusted: bool) -> SchemaNode:
        """Unless the engine is `trusted` with every keyword that it is given, every value is checked."""
        for node in self._nodes.made:
            node.checked |= not trusted
        return self.root

    def _fill(self, node: SchemaNode) -> None:
        values: list[Any] = []
        for shape in self._nodes.logic.shapes(*node.terms):
            self._nodes.work.spend(4)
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

    def _listed(self, shape: Alternative, node: SchemaNode) -> tuple[list[Any], frozenset[str]]:
        """The values that are few enough to list, and the kinds that are left."""
        values, kinds = shape.listed(integers="integer" in shape.loose)
        if shape.values is not None:
            node.checked |= bool(shape.loose)
        elif shape.loose:
            node.checked |= bool(kinds & shape.loose)
            values = [value for value in values if self._nodes.logic.admits(node.terms, value)]
        return values, kinds

    def _forms(self, shape: Alternative, kinds: frozenset[str], node: SchemaNode) -> Iterator[Form]:
        if kinds & NUMBERS:
            yield self._number(shape, node)
        if "string" in kinds:
            yield self._string(shape, node)
        if "array" in kinds:
            yield from _placing_wanted(self._array(shape, node), shape)
        if "object" in kinds:
            yield object_form(self._nodes, shape, node)

    def _number(self, shape: Alternative, node: SchemaNode) -> Number:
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
        if not self._nodes.precision.patterns_and_multiples:
            form.multiple = None
        return form

    def _string(self, shape: Alternative, node: SchemaNode) -> String:
        patterns = [
            self._nodes.document.patterns[pattern] for pattern in dict.fromkeys(shape.each("pattern"))
        ]
        formats = [name for name in dict.fromkeys(shape.each("format")) if name in KNOWN_FORMATS]
        node.checked |= bool(formats) or not all(pattern.exact for pattern in patterns)
        if patterns and not self._nodes.precision.patterns_and_multiples:
            node.checked, patterns = True, []
        form = String(*shape.counts("Length"), patterns, formats)
        node.checked |= form.most_digits < math.inf  # The cap may leave no way on but a rewind.
        return form

    def _array(self, shape: Alternative, node: SchemaNode) -> Array:
        length = max(map(len, shape.each("prefixItems")), default=0)
        *prefix, rest = [self._nodes.of(shape.item(index)) for index in range(length + 1)]
        least, most = shape.counts("Items")
        unique = any(shape.each("uniqueItems"))
        containing = [atom for atom in shape.atoms if "contains" in atom]
        wanted = [self._nodes.of([*rest.terms, atom["contains"]]) for atom in containing]
        least = max([least, *(atom.get("minContains", 1) for atom in containing)])
        if unique and not prefix and (choices := self._nodes.choices(rest.terms)) is not None:
            most = min(most, len(choices))
        node.checked |= unique or bool(containing)
        return Array(prefix, rest if least <= most else self._nodes.of([False]), least, most, unique, wanted)


def _placing_wanted(form: Array, shape: Alternative) -> Iterator[Array]:
    """A short array gets a form for each place of the item that it must contain, which masks then enforce."""
    if (
        len(form.wanted) != 1
        or form.prefix
        or not 0 < form.most <= _SHORT_ARRAY
        or 0 in shape.each("minContains")
    ):
        yield form
        return
    for index in range(int(form.most)):
        yield replace(form, prefix=[*[form.rest] * index, *form.wanted], least=max(form.least, index + 1))
