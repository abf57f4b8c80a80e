"""What can be known only of a whole graph: costs, checks that spread, and why there is no value."""

import math
from graphlib import CycleError, TopologicalSorter

from forkwright.grammar.schema.document import Document, Schema, in_place
from forkwright.grammar.schema.forms import Array, Object, SchemaNode
from forkwright.grammar.schema.nodes import Nodes
from forkwright.protocol.errors import GrammarError

MAX_SHORTEST_VALUE = 100_000
"""A value that needs more characters than this counts as impossible: it could never be finished."""


def find_costs(nodes: Nodes) -> None:
    """Costs only fall, from infinity, so a value that could only nest for ever keeps none."""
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
    """A part may pass its check for one form while the text follows another, so the whole is checked."""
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


def why_empty(nodes: Nodes) -> GrammarError:
    """Blames the innermost required value that cannot exist, and the keyword that first makes it so."""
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
    if culprit := next((list(start)[-1] for start in starts if not nodes.logic.shapes(start)), None):
        return nodes.document.error(schema, culprit, "leaves no valid value")
    complaint = f"leaves no valid value, or none of under {MAX_SHORTEST_VALUE} characters"
    return nodes.document.error(schema, keywords[-1], complaint)


def refuse_loops(document: Document) -> None:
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
