"""Builds an object's form: the property names that it allows, and the node for each value."""

import math

from forkwright.grammar.patterns import ANY_CHARACTER, Pattern
from forkwright.grammar.schema.alternatives import Alternative, Implied
from forkwright.grammar.schema.document import Schema
from forkwright.grammar.schema.forms import Object, SchemaNode
from forkwright.grammar.schema.nodes import Nodes

ARGUMENTS = Implied(type="object")
"""Marks a tool's arguments: an object that has undeclared properties only if its schema asks for them."""

_MOST_PARTS = 3
_MOST_NAMES_IN_PARTS = 12


def object_form(nodes: Nodes, alternative: Alternative, node: SchemaNode) -> Object:
    name_terms = list(nodes.logic.simplify(alternative.each("propertyNames")))
    choices = nodes.choices(name_terms) if name_terms else None
    members = {
        name: nodes.of(
            alternative.member(name, nodes.work) if nodes.logic.admits(name_terms, name) else [False]
        )
        for name in [*alternative.names(), *(name for name in choices or () if isinstance(name, str))]
    }
    is_open = choices is None and not _takes_only_declared(nodes, alternative)
    rest = nodes.of(alternative.each("additionalProperties") if is_open else [False])
    patterned = _patterned(nodes, alternative, node) if choices is None else []
    if name_terms and choices is None:
        node.checked = True
        if not (patterned or (members and rest.terms)) and (pattern := _name_pattern(nodes, name_terms)):
            patterned, rest = [(pattern, rest)], nodes.of([False])
    if patterned and not nodes.precision.patterns_and_multiples:
        node.checked, patterned, rest = True, [], nodes.union([rest, *(child for _, child in patterned)])
    least, most = alternative.counts("Properties")
    required = alternative.required()
    node.checked |= least > len(required) or most < math.inf
    return Object(
        members, required, patterned, rest, least, most, name_terms, _parts(nodes, alternative, node)
    )


def _parts(nodes: Nodes, alternative: Alternative, node: SchemaNode) -> list[list[str]]:
    """The names that each subschema adds, if there are few enough for a parser to follow every order."""
    declarations = alternative.declarations()
    if not 1 < len(declarations) <= _MOST_PARTS or len(nodes.logic.alternatives(*node.terms)) > 1:
        return []
    owners = {name: index for index, names in reversed(list(enumerate(declarations))) for name in names}
    parts = [[name for name in names if owners[name] == index] for index, names in enumerate(declarations)]
    return parts if len(owners) <= _MOST_NAMES_IN_PARTS else []


def _patterned(nodes: Nodes, alternative: Alternative, node: SchemaNode) -> list[tuple[Pattern, SchemaNode]]:
    holders = [atom for atom in alternative.atoms if atom.get("patternProperties")]
    if not holders:
        return []
    others = [
        a.get("additionalProperties", True) for a in alternative.atoms if not a.get("patternProperties")
    ]
    terms: dict[str, list[Schema]] = {}
    for atom in holders:
        for pattern, child in atom["patternProperties"].items():
            terms.setdefault(pattern, []).append(child)
    pairs = [(nodes.document.patterns[key], nodes.of(own + others)) for key, own in terms.items()]
    rest = nodes.of(alternative.each("additionalProperties"))
    # A translated pattern may match other names than the original, which would then get the wrong schema.
    may_differ = False not in rest.terms and any("\\" in key or "$" in key for key in terms)
    node.checked |= may_differ or len(holders) > 1 or not all(pattern.exact for pattern, _ in pairs)
    pairs = [(pattern, child if pattern.exact else nodes.union([child, rest])) for pattern, child in pairs]
    if len(pairs) == 1 or nodes.precision.separate_key_patterns:
        return pairs
    node.checked = True
    either = Pattern(f"(?:{'|'.join(pattern.text for pattern, _ in pairs)})", pairs[0][0].example)
    return [(either, nodes.union([child for _, child in pairs]))]


def _name_pattern(nodes: Nodes, terms: list[Schema]) -> Pattern | None:
    alternatives = [
        alternative for alternative in nodes.logic.alternatives(*terms) if "string" in alternative.kinds
    ]
    if len(alternatives) != 1:
        return None
    if patterns := alternatives[0].each("pattern"):
        return nodes.document.patterns[patterns[0]]
    least, most = alternatives[0].counts("Length")
    return Pattern(f"{ANY_CHARACTER}{{{least},{most if most < 2**31 else ''}}}", "a" * min(least, 256))


def _takes_only_declared(nodes: Nodes, alternative: Alternative) -> bool:
    if (
        not nodes.declared_only
        or alternative.each("additionalProperties")
        or alternative.each("propertyNames")
    ):
        return False
    # An inexact alternative may have lost the subschemas that declare its properties.
    is_exact, declares = "object" not in alternative.inexact, bool(alternative.declarations())
    is_arguments = any(atom is ARGUMENTS for atom in alternative.atoms)
    is_declared = (declares or is_exact) if is_arguments else (declares and is_exact)
    return is_declared and alternative.counts("Properties")[0] <= len(alternative.names())
