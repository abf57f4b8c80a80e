"""Finds recursion in a grammar, and rewrites right recursion as left recursion.

An Earley parser's work for each character grows with the depth of right recursion, so under a rule such as
`line ::= [a-z] line | "."` a long line would exceed llguidance's limits. Left recursion has a constant cost.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from graphlib import CycleError, TopologicalSorter

from forkwright.grammar.ebnf.rules import MAX_ITEMS, Item, Rules, pruned, references


def non_recursive(rules: Rules) -> list[int]:
    """The rules that reach no recursion, each after those that it refers to."""
    return _acyclic_order({rule: references(itertools.chain(*rules[rule])) for rule in rules})


def _acyclic_order(graph: Mapping[int, Iterable[int]]) -> list[int]:
    sorter, order = TopologicalSorter(graph), list[int]()
    with contextlib.suppress(CycleError):
        sorter.prepare()
    while ready := sorter.get_ready():
        order += ready
        sorter.done(*ready)
    return order


def without_right_recursion(rules: Rules) -> Rules:
    """An equivalent grammar without right recursion, or the same one if that would be too large."""
    tails = {rule: [tail for tail in map(_tail, rules[rule]) if tail is not None] for rule in rules}
    recursive = rules.keys() - _acyclic_order(tails)
    entries = {0}
    for sequence in itertools.chain.from_iterable(rules.values()):
        entries.update(references(sequence if _tail(sequence) is None else sequence[:-1]))
    rewritten, numbers, size = dict(rules), itertools.count(max(rules) + 1), 0
    for entry in sorted(entries & recursive):
        added = _left_recursive(entry, rules, recursive, numbers)
        size += sum(len(sequence) for alternatives in added.values() for sequence in alternatives)
        if size > MAX_ITEMS:
            return rules
        rewritten |= added
    return pruned(rewritten) if recursive else rules


def _left_recursive(entry: int, rules: Rules, recursive: set[int], numbers: Iterator[int]) -> Rules:
    """Redefine `entry` with a new rule for each that it ends in, which matches the text before that one."""
    before = {entry: next(numbers)}
    added: Rules = {entry: [], before[entry]: [[]]}
    pending = [entry]
    while pending:
        rule = pending.pop()
        for sequence in rules[rule]:
            start, tail = Item(before[rule]), _tail(sequence)
            if tail is None or tail not in recursive:
                added[entry].append([start, *sequence])
                continue
            if tail not in before:
                before[tail] = next(numbers)
                pending.append(tail)
            added.setdefault(before[tail], []).append([start, *sequence[:-1]])
            if not sequence[-1].least:
                added[entry].append([start, *sequence[:-1]])
    return added


def _tail(sequence: list[Item]) -> int | None:
    """The rule that a sequence ends in, once or optionally."""
    return next(references(item for item in sequence[-1:] if item.most == 1), None)
