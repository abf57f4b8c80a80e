"""Builds the graph of forms from a schema's alternatives, and marks the nodes that need a check."""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from forkwright.grammar.schema import passes
from forkwright.grammar.schema.alternatives import NUMBERS, Alternative, Bound
from forkwright.grammar.schema.document import Schema
from forkwright.grammar.schema.emptiness import has_no_value
from forkwright.grammar.schema.formats import KNOWN_FORMATS
from forkwright.grammar.schema.forms import Array, Form, Literals, Number, SchemaNode, String
from forkwright.grammar.schema.nodes import Nodes
from forkwright.grammar.schema.objects import object_form

_SHORT_ARRAY = 16


class Graph:
    """The graph of values that satisfy a document and the schema `also`. Forms with no value are dropped."""

    def __init__(self, nodes: Nodes, also: Schema = True) -> None:
        passes.reject_ref_cycles(nodes.document)
        self._nodes = nodes
        self.root = nodes.of([nodes.document.root, also])
        for node in nodes.made:
            self._fill(node)
        passes.find_costs(nodes)
        if self.root.cost == math.inf:
            raise passes.unsatisfiable_error(nodes)
        passes.check_ambiguous_parents(nodes)

    def checked_root(self, trusted: bool) -> SchemaNode:
        """Return the root.

        Unless the engine is `trusted` to enforce every keyword, mark all nodes as checked.
        """
        for node in self._nodes.made:
            node.checked |= not trusted
        return self.root

    def _fill(self, node: SchemaNode) -> None:
        values: list[Any] = []
        digits_only = False
        for alternative in self._nodes.logic.alternatives(*node.terms):
            self._nodes.work.spend(4)
            listed, kinds = self._listed(alternative, node)
            values += listed
            digits_only |= self._nodes.document.has_draft_4 and alternative.names_integer()
            node.forms += self._forms(alternative, kinds, node)
        node.lists_containers = any(isinstance(value, list | dict) for value in values)
        if by_text := {json.dumps(value, ensure_ascii=False): value for value in values}:
            node.forms.append(Literals(list(by_text.values()), sorted(by_text, key=len), digits_only))

    def _listed(self, alternative: Alternative, node: SchemaNode) -> tuple[list[Any], frozenset[str]]:
        """The values that are few enough to list, and the kinds that are left."""
        values, kinds = alternative.listed(integers="integer" in alternative.inexact)
        if alternative.values is not None:
            node.checked |= bool(alternative.inexact)
        elif alternative.inexact:
            node.checked |= bool(kinds & alternative.inexact)
            values = [value for value in values if self._nodes.logic.admits(node.terms, value)]
        return values, kinds

    def _forms(self, alternative: Alternative, kinds: frozenset[str], node: SchemaNode) -> Iterator[Form]:
        if kinds & NUMBERS:
            yield self._number(alternative, node)
        if "string" in kinds:
            string = self._string(alternative, node)
            if not has_no_value(string, self._nodes.work):
                yield string
        if "array" in kinds:
            yield from _expand_contains(self._array(alternative, node), alternative)
        if "object" in kinds:
            yield object_form(self._nodes, alternative, node)

    def _number(self, alternative: Alternative, node: SchemaNode) -> Number:
        multiple = alternative.multiple()
        if "fraction" in alternative.kinds:
            form = Number(False, *alternative.bounds(), multiple)
            node.checked |= "integer" not in alternative.kinds
        else:
            first, last, _step = alternative.integers()
            form = Number(True, Bound(first), Bound(last), multiple, self._nodes.document.has_draft_4)
        node.checked |= form.is_approximate
        if not self._nodes.precision.patterns_and_multiples:
            form.multiple = None
        return form

    def _string(self, alternative: Alternative, node: SchemaNode) -> String:
        patterns = [
            self._nodes.document.patterns[pattern] for pattern in dict.fromkeys(alternative.each("pattern"))
        ]
        formats = [name for name in dict.fromkeys(alternative.each("format")) if name in KNOWN_FORMATS]
        node.checked |= bool(formats) or not all(pattern.exact for pattern in patterns)
        if patterns and not self._nodes.precision.patterns_and_multiples:
            node.checked, patterns = True, []
        form = String(*alternative.counts("Length"), patterns, formats)
        node.checked |= form.most_digits < math.inf  # The digit cap may cause a dead end and a rollback.
        return form

    def _array(self, alternative: Alternative, node: SchemaNode) -> Array:
        length = max(map(len, alternative.each("prefixItems")), default=0)
        *prefix, rest = [self._nodes.of(alternative.item(index)) for index in range(length + 1)]
        least, most = alternative.counts("Items")
        unique = any(alternative.each("uniqueItems"))
        containing = [atom for atom in alternative.atoms if "contains" in atom]
        contains = [self._nodes.of([*rest.terms, atom["contains"]]) for atom in containing]
        least = max([least, *(atom.get("minContains", 1) for atom in containing)])
        if unique and not prefix and (choices := self._nodes.choices(rest.terms)) is not None:
            most = min(most, len(choices))
        node.checked |= unique or bool(containing)
        return Array(
            prefix, rest if least <= most else self._nodes.of([False]), least, most, unique, contains
        )


def _expand_contains(form: Array, alternative: Alternative) -> Iterator[Array]:
    """Split a short array into one form for each position of its `contains` item, so masks enforce it."""
    if (
        len(form.contains) != 1
        or form.prefix
        or not 0 < form.most <= _SHORT_ARRAY
        or 0 in alternative.each("minContains")
    ):
        yield form
        return
    for index in range(int(form.most)):
        yield replace(form, prefix=[*[form.rest] * index, *form.contains], least=max(form.least, index + 1))
