"""The form of an object: which names it may have, and what each may hold."""

import math

from forkwright.grammar.patterns import ANY_CHARACTER, Pattern
from forkwright.grammar.schema.alternatives import Alternative, Implied
from forkwright.grammar.schema.document import Schema
from forkwright.grammar.schema.forms import Object, SchemaNode
from forkwright.grammar.schema.nodes import Nodes

ARGUMENTS = Implied(type="object")
"""A tool's arguments are an object, which has undeclared properties only if its schema speaks of them."""

_MOST_PARTS = 3
_MOST_NAMES_IN_PARTS = 12


def object_form(nodes: Nodes, shape: Alternative, node: SchemaNode) -> Object:
    name_terms = list(nodes.logic.essence(shape.each("propertyNames")))
    choices = nodes.choices(name_terms) if name_terms else None
    members = {
        name: nodes.of(shape.member(name, nodes.work) if nodes.logic.admits(name_terms, name) else [False])
        for name in [*shape.names(), *(name for name in choices or () if isinstance(name, str))]
    }
    is_open = choices is None and not _takes_only_declared(nodes, shape)
    rest = nodes.of(shape.each("additionalProperties") if is_open else [False])
    patterned = _patterned(nodes, shape, node) if choices is None else []
    if name_terms and choices is None:
        node.checked = True
        if not (patterned or (members and rest.terms)) and (pattern := _name_pattern(nodes, name_terms)):
            patterned, rest = [(pattern, rest)], nodes.of([False])
    if patterned and not nodes.precision.patterns_and_multiples:
        node.checked, patterned, rest = True, [], nodes.union([rest, *(child for _, child in patterned)])
    least, most = shape.counts("Properties")
    required = shape.required()
    node.checked |= least > len(required) or most < math.inf
    return Object(members, required, patterned, rest, least, most, name_terms, _parts(nodes, shape, node))


def _parts(nodes: Nodes, shape: Alternative, node: SchemaNode) -> list[list[str]]:
    """The names that each subschema adds, if there are few enough for a parser to follow every order."""
    declarations = shape.declarations()
    if not 1 < len(declarations) <= _MOST_PARTS or len(nodes.logic.shapes(*node.terms)) > 1:
        return []
    owners = {name: index for index, names in reversed(list(enumerate(declarations))) for name in names}
    parts = [[name for name in names if owners[name] == index] for index, names in enumerate(declarations)]
    return parts if len(owners) <= _MOST_NAMES_IN_PARTS else []


def _patterned(nodes: Nodes, shape: Alternative, node: SchemaNode) -> list[tuple[Pattern, SchemaNode]]:
    holders = [atom for atom in shape.atoms if atom.get("patternProperties")]
    if not holders:
        return []
    others = [a.get("additionalProperties", True) for a in shape.atoms if not a.get("patternProperties")]
    terms: dict[str, list[Schema]] = {}
    for atom in holders:
        for pattern, child in atom["patternProperties"].items():
            terms.setdefault(pattern, []).append(child)
    pairs = [(nodes.document.patterns[key], nodes.of(own + others)) for key, own in terms.items()]
    rest = nodes.of(shape.each("additionalProperties"))
    # A name that a narrowed class leaves out, or a widened pattern takes in, would get the wrong value.
    doubtful = False not in rest.terms and any("\\" in key or "$" in key for key in terms)
    node.checked |= doubtful or len(holders) > 1 or not all(pattern.exact for pattern, _ in pairs)
    pairs = [(pattern, child if pattern.exact else nodes.union([child, rest])) for pattern, child in pairs]
    if len(pairs) == 1 or nodes.precision.separate_key_patterns:
        return pairs
    node.checked = True
    either = Pattern(f"(?:{'|'.join(pattern.text for pattern, _ in pairs)})", pairs[0][0].example)
    return [(either, nodes.union([child for _, child in pairs]))]


def _name_pattern(nodes: Nodes, terms: list[Schema]) -> Pattern | None:
    shapes = [shape for shape in nodes.logic.shapes(*terms) if "string" in shape.kinds]
    if len(shapes) != 1:
        return None
    if patterns := shapes[0].each("pattern"):
        return nodes.document.patterns[patterns[0]]
    least, most = shapes[0].counts("Length")
    return Pattern(f"{ANY_CHARACTER}{{{least},{most if most < 2**31 else ''}}}", "a" * min(least, 256))


def _takes_only_declared(nodes: Nodes, shape: Alternative) -> bool:
    if not nodes.declared_only or shape.each("additionalProperties") or shape.each("propertyNames"):
        return False
    # A loose shape may have lost the very subschemas that declare its properties.
    is_exact, declares = "object" not in shape.loose, bool(shape.declarations())
    is_arguments = any(atom is ARGUMENTS for atom in shape.atoms)
    is_declared = (declares or is_exact) if is_arguments else (declares and is_exact)
    return is_declared and shape.counts("Properties")[0] <= len(shape.names())
