"""Flattens nested loops, which are ambiguous, into left-linear rules.

Under `(text | element)*` with `text ::= [^<]+`, a `text` may start at any character, and an Earley parser
keeps an item for each possible start. In left-linear rules every item starts where the outer loop does.
"""

import itertools
from collections import Counter
from collections.abc import Callable
from functools import reduce

from forkwright.grammar.ebnf.recursion import non_recursive
from forkwright.grammar.ebnf.rules import MAX_ITEMS, Item, Rules, pruned, references


def without_nested_loops(rules: Rules) -> Rules:
    """An equivalent grammar with its nested loops flattened, or the same one if that would be too large."""
    try:
        return _LoopFlattener(_with_shared_loops(_with_explicit_loops(rules))).flatten()
    except (_TooManyItems, RecursionError):
        return rules


def _with_explicit_loops(rules: Rules) -> Rules:
    """Rewrite each `r ::= a | r b` as `r ::= (a) (b)*`."""
    rewritten, numbers = dict(rules), itertools.count(max(rules) + 1)
    for rule, alternatives in rules.items():
        if steps := [sequence[1:] for sequence in alternatives if sequence[:1] == [Item(rule)]]:
            first, step = next(numbers), next(numbers)
            rewritten[first] = [sequence for sequence in alternatives if sequence[:1] != [Item(rule)]]
            rewritten[step] = steps
            rewritten[rule] = [[Item(first), Item(step, 0, None)]]
    return rewritten


def _with_shared_loops(rules: Rules) -> Rules:
    """Give equal loops over a rule one rule of their own, so that they count as a single use of it."""
    numbers: dict[Item, int] = {}
    first_number = max(rules) + 1

    def share(item: Item) -> Item:
        if _is_loop(item) and isinstance(item.symbol, int):
            return Item(numbers.setdefault(item, first_number + len(numbers)))
        return item

    return _map_items(rules, share) | {number: [[loop]] for loop, number in numbers.items()}


def _map_items(rules: Rules, change: Callable[[Item], Item]) -> Rules:
    return {rule: [list(map(change, sequence)) for sequence in rules[rule]] for rule in rules}


class _TooManyItems(Exception):
    pass


class _LoopFlattener:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._added: Rules = {}
        self._numbers = itertools.count(max(rules) + 1)
        self._items = 0
        uses = Counter(references(item for rule in rules.values() for item in itertools.chain(*rule)))
        # Every cycle holds the start rule or a rule with two uses, so inlining these comes to an end.
        self._inlinable = {rule for rule in rules if rule and uses[rule] == 1} | set(non_recursive(rules))
        self._has_loop: dict[int, bool] = {}

    def flatten(self) -> Rules:
        return pruned(_map_items(self._rules, self._flatten_item) | self._added)

    def _flatten_item(self, item: Item) -> Item:
        if _is_loop(item) and self._holds_loop(item):
            return self._new_rule([self._append([], item)])
        return item

    def _holds_loop(self, item: Item) -> bool:
        """Whether the item is a rule that can be inlined, and doing so uncovers a loop."""
        if not isinstance(rule := item.symbol, int) or rule not in self._inlinable:
            return False
        if rule not in self._has_loop:
            items = itertools.chain(*self._rules[rule])
            self._has_loop[rule] = any(_is_loop(inner) or self._holds_loop(inner) for inner in items)
        return self._has_loop[rule]

    def _append(self, prefix: list[Item], item: Item) -> list[Item]:
        """A sequence that matches `prefix` and then `item`."""
        self._items += 1
        if self._items > MAX_ITEMS:
            raise _TooManyItems
        if _is_loop(item):
            before = self._new_rule(ways_in := [prefix])
            after = self._new_rule([self._append([before], Item(item.symbol))])
            ways_in.append([after])
            return [after if item.least else before]
        if isinstance(item.symbol, int) and item.most == 1 and self._holds_loop(item):
            before = self._new_rule([prefix])
            alternatives = [reduce(self._append, sequence, [before]) for sequence in self._rules[item.symbol]]
            return [self._new_rule(alternatives if item.least else [*alternatives, [before]])]
        return [*prefix, item]

    def _new_rule(self, alternatives: list[list[Item]]) -> Item:
        self._added[number := next(self._numbers)] = alternatives
        return Item(number)


def _is_loop(item: Item) -> bool:
    return item.most is None and item.least <= 1
