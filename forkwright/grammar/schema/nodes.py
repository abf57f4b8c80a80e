"""Creates one graph node for each distinct set of subschemas, and holds the state of one analysis."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from forkwright.grammar.schema.document import Document, Schema
from forkwright.grammar.schema.forms import SchemaNode
from forkwright.grammar.schema.logic import Logic
from forkwright.grammar.schema.validation import Validator
from forkwright.grammar.work import WorkBudget


class Precision(NamedTuple):
    """Which features go into the mask. They are turned off if analysis is too slow or compiling fails."""

    logic: bool = True
    separate_key_patterns: bool = True
    patterns_and_multiples: bool = True


class Nodes:
    def __init__(
        self,
        document: Document,
        validator: Validator,
        work: WorkBudget,
        precision: Precision,
        declared_only: bool,
    ) -> None:
        self.made: list[SchemaNode] = []
        self.document = document
        self.work = work
        self.precision = precision
        self.declared_only = declared_only
        """Whether objects that declare properties exclude all others by default."""
        self.logic = Logic(document, validator, work, precision.logic)
        self._by_terms: dict[tuple[int, ...], SchemaNode] = {}
        self._unions: dict[tuple[int, ...], Schema] = {}

    def of(self, terms: Iterable[Schema]) -> SchemaNode:
        self.work.spend(2)
        simplified = self.logic.simplify(terms)
        key = tuple(map(id, simplified))
        if key not in self._by_terms:
            self._by_terms[key] = SchemaNode(simplified)
            self.made.append(self._by_terms[key])
        return self._by_terms[key]

    def choices(self, terms: Iterable[Schema]) -> list[Any] | None:
        """Every value that meets the terms, if they are few enough to list."""
        choices = []
        for alternative in self.logic.alternatives(*terms):
            values, others = alternative.listed(integers=True)
            if others:
                return None
            choices += values
        return choices

    def union(self, nodes: list[SchemaNode]) -> SchemaNode:
        union = {"anyOf": [{"allOf": list(node.terms)} for node in nodes]}
        return self.of([self._unions.setdefault(tuple(map(id, nodes)), union)])

    def is_empty(self, schema: Schema) -> bool:
        known = self._by_terms.get(tuple(map(id, self.logic.simplify([schema]))))
        return known.cost == math.inf if known else not self.logic.alternatives(schema)
