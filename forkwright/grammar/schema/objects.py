"""Builds an object's form: the property names that it allows, and the node for each value."""

import math
import re
from itertools import combinations

from forkwright.grammar.patterns import ANY_CHARACTER, Pattern
from forkwright.grammar.schema.alternatives import Alternative, Implied
from forkwright.grammar.schema.document import Keywords, Schema
from forkwright.grammar.schema.emptiness import matches_only
from forkwright.grammar.schema.forms import Object, SchemaNode
from forkwright.grammar.schema.nodes import Nodes

ARGUMENTS = Implied(type="object")
"""Marks a tool's arguments: an object that has undeclared properties only if its schema asks for them."""

_MOST_SEQUENCES = 4
_MOST_FREE_NAMES = 12
_LITERAL_PREFIX = re.compile(r"(?:\w|\\u[0-9a-f]{4})*")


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
    patterned = [(key, child) for key, child in patterned if not matches_only(key, members, nodes.work)]
    least, most = alternative.counts("Properties")
    required = alternative.required()
    node.checked |= least > len(required) or most < math.inf
    sequences = _sequences(nodes, alternative, node, list(members))
    # Where undeclared keys are only a default, required keys go first: the model may not know their names.
    asks_for_undeclared = bool(patterned or alternative.each("additionalProperties") or name_terms)
    mixes_undeclared = asks_for_undeclared and bool(required)
    return Object(members, required, patterned, rest, least, most, name_terms, sequences, mixes_undeclared)


def _sequences(nodes: Nodes, alternative: Alternative, node: SchemaNode, names: list[str]) -> list[list[str]]:
    """Group the required names by the subschema that declares them, since `allOf` states no order.

    A name that only some cases require, as under `if` or `dependentRequired`, is in a group of its own. The
    other names of a union's branch keep one order, so that those which select it stay where they are.
    """
    branches = [one for one in nodes.logic.alternatives(*node.terms) if "object" in one.kinds]
    declarations, needed = alternative.declarations(), set(alternative.required())
    optional_elsewhere = _optional_names(nodes, branches, declarations) if len(branches) > 1 else set()
    free = [name for name in names if name in needed and name in optional_elsewhere][:_MOST_FREE_NAMES]
    ordered = [name for name in names if name in needed and name not in free]
    owners = {name: index for index, one in reversed(list(enumerate(declarations))) for name in one}
    groups: dict[int, list[str]] = {}
    for name in ordered:
        groups.setdefault(owners.get(name, len(declarations) - 1), []).append(name)
    is_one_order = len(groups) > (_MOST_SEQUENCES if len(branches) == 1 else 1)
    return [*([ordered] if is_one_order else groups.values()), *([name] for name in free)]


def _optional_names(nodes: Nodes, branches: list[Alternative], declarations: list[Keywords]) -> set[str]:
    """The names that some branch shares the declaration of, and does not require."""
    names: set[str] = set()
    for branch in branches:
        nodes.work.spend()
        shared = (one for one in branch.declarations() if any(one is own for own in declarations))
        names |= set().union(*shared).difference(branch.required())
    return names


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
        node.checked |= _may_overlap([pattern for pattern, _ in pairs], nodes)
        return pairs
    node.checked = True
    either = Pattern(f"(?:{'|'.join(pattern.text for pattern, _ in pairs)})", pairs[0][0].example)
    return [(either, nodes.union([child for _, child in pairs]))]


def _may_overlap(patterns: list[Pattern], nodes: Nodes) -> bool:
    """Whether a name might match two patterns. The mask would then allow the values of either."""
    nodes.work.spend(len(patterns) ** 2 // 16)
    prefixes = [found[0] for one in patterns if (found := _LITERAL_PREFIX.match(one.text))]
    return any(one.startswith(other) or other.startswith(one) for one, other in combinations(prefixes, 2))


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
