"""Passes over a whole schema graph: shortest values, propagation of checks, and error diagnosis."""

import math
from graphlib import CycleError, TopologicalSorter

from forkwright.grammar.schema.document import Document, Schema, in_place
from forkwright.grammar.schema.forms import Array, Object, SchemaNode
from forkwright.grammar.schema.nodes import Nodes
from forkwright.protocol.errors import GrammarError

MAX_SHORTEST_VALUE = 100_000
"""A value that needs more characters than this counts as impossible: it could never be finished."""


def find_costs(nodes: Nodes) -> None:
    """Compute each node's shortest value as a fixed point, then drop the forms that have no value.

    Costs start at infinity and only fall, so a node that can only recurse forever keeps an infinite cost.
    """
    changed = True
    while changed:
        nodes.work.spend(len(nodes.made))
        changed = False
        for node in reversed(nodes.made):
            cost = min((form.cost() for form in node.forms), default=math.inf)
            if cost < min(node.cost, MAX_SHORTEST_VALUE):
                node.cost, changed = cost, True
    for node in nodes.made:
        node.forms = sorted(
            (f for f in node.forms if f.cost() < MAX_SHORTEST_VALUE), key=lambda form: form.cost()
        )


def check_ambiguous_parents(nodes: Nodes) -> None:
    """Mark the ambiguous ancestors of checked nodes as checked too.

    A member could pass its check under one of its parent's forms while the rest of the text follows another.
    """
    parents: dict[SchemaNode, set[SchemaNode]] = {node: set() for node in nodes.made}
    for node in nodes.made:
        for child in node.children():
            parents[child].add(node)
    above: set[SchemaNode] = set()
    pending = [node for node in nodes.made if node.checked]
    while pending:
        found = parents[pending.pop()] - above
        above |= found
        pending += found
    for node in above:
        kinds = [type(form) for form in node.forms]
        node.checked |= any(isinstance(form, Object) and form.patterned for form in node.forms)
        node.checked |= kinds.count(Object) > 1 or kinds.count(Array) > 1 or node.lists_containers


def unsatisfiable_error(nodes: Nodes) -> GrammarError:
    """The error for an unsatisfiable schema, at the keyword that empties its innermost required value."""
    schema, seen = nodes.document.root, set()
    while isinstance(schema, dict) and id(schema) not in seen:
        seen.add(id(schema))
        parts = [schema.get("properties", {}).get(name, True) for name in schema.get("required", ())]
        parts += [nodes.document.targets[schema["$ref"]]] if "$ref" in schema else []
        parts += [schema.get("items", True)] if schema.get("minItems") else []
        empty = (p for p in parts if isinstance(p, dict) and id(p) not in seen and nodes.is_empty(p))
        schema = next(empty, schema)
    if isinstance(schema, bool):
        return GrammarError("the schema admits no value", pointer="")
    keywords = list(schema)
    starts = ({key: schema[key] for key in keywords[: count + 1]} for count in range(len(keywords)))
    if culprit := next((list(start)[-1] for start in starts if not nodes.logic.alternatives(start)), None):
        return nodes.document.error(schema, culprit, "leaves no valid value")
    reason = f"leaves no valid value, or none of under {MAX_SHORTEST_VALUE} characters"
    return nodes.document.error(schema, keywords[-1], reason)


def reject_ref_cycles(document: Document) -> None:
    """Raise `GrammarError` for a `$ref` cycle that never descends into the value, and so never ends."""
    reached: dict[str, list[str]] = {}
    holders: dict[str, Schema] = {}
    for name, target in document.targets.items():
        subschemas = [target]
        for schema in subschemas:
            if isinstance(schema, dict):
                subschemas += [child for key, child in in_place(schema, document.targets) if key != "$ref"]
                if "$ref" in schema:
                    reached.setdefault(name, []).append(schema["$ref"])
                    holders[name] = schema
    try:
        TopologicalSorter(reached).prepare()
    except CycleError as error:
        raise document.error(holders[error.args[1][0]], "$ref", "leads back to itself") from None
