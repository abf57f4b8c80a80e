"""A radix tree over tokens, whose edges are pages.

Pages are aligned to positions, so an edge is never split: sequences that diverge inside a page have sibling
pages with a common prefix. Siblings are kept sorted, so a bisection finds the one that shares the longest
prefix with a query, and matches are exact to the token.
"""

from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from forkwright.protocol.step import PAGE_TOKENS

_tokens_of = attrgetter("tokens")


class Namespace(NamedTuple):
    """The part of the cache key besides the tokens. Only sequences in one namespace share pages."""

    adapter: str | None = None
    salt: str | None = None
    session: int | None = None
    """Set to keep pages private to one program."""


@dataclass(eq=False, slots=True)
class RadixNode:
    """A page and the tokens written to it so far. Only a full page has children."""

    page: int
    tokens: tuple[int, ...] = ()
    parent: "RadixNode | Namespace | None" = None
    """A sequence's first page has its namespace as parent. A page that is not in the tree has None."""
    claimed: bool = False
    """Whether a sequence is appending to the page in the current step."""

    @property
    def is_cached(self) -> bool:
        return self.parent is not None

    def ends_unclaimed_at(self, slot: int) -> bool:
        """Whether a sequence may append in place at this slot."""
        return len(self.tokens) == slot and not self.claimed


class Match(NamedTuple):
    """The pages that hold a prefix. The last one may hold other tokens after it."""

    nodes: list[RadixNode]
    length: int
    seen: int
    """The length of the prefix in the tree. `length` is less if the last checkpoint lies further back."""


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    if first == second:
        return len(first)
    for length, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return length
    return min(len(first), len(second))


@dataclass
class RadixTree:
    _children: dict[RadixNode | Namespace, list[RadixNode]] = field(default_factory=dict)

    def match(self, namespace: Namespace, tokens: list[int], limit: int) -> Match:
        """The longest stored prefix of `tokens[:limit]`."""
        nodes: list[RadixNode] = []
        length = 0
        while length < limit and length % PAGE_TOKENS == 0:
            wanted = tuple(tokens[length : min(length + PAGE_TOKENS, limit)])
            node, shared = self.closest(nodes[-1] if nodes else namespace, wanted)
            if node is None:
                break
            nodes.append(node)
            length += shared
        return Match(nodes, length, length)

    def closest(self, parent: RadixNode | Namespace, tokens: tuple[int, ...]) -> tuple[RadixNode | None, int]:
        """The child that shares the longest prefix with `tokens`, and that prefix's length."""
        siblings = self._children.get(parent, [])
        place = bisect_left(siblings, tokens, key=_tokens_of)
        if place < len(siblings) and siblings[place].tokens == tokens:
            return siblings[place], len(tokens)
        best, longest = None, 0
        for node in siblings[max(place - 1, 0) : place + 1]:
            if (shared := common_length(node.tokens, tokens)) > longest:
                best, longest = node, shared
        return best, longest

    def write(self, node: RadixNode, parent: RadixNode | Namespace, tokens: tuple[int, ...]) -> None:
        """Set the node's tokens, and insert it under `parent`."""
        self.remove(node)
        node.parent, node.tokens = parent, tokens
        insort(self._children.setdefault(parent, []), node, key=_tokens_of)

    def append(self, node: RadixNode, token: int) -> None:
        """Add a token to a page that is in the tree. Only its siblings can make it change places."""
        assert node.parent is not None
        if len(self._children[node.parent]) == 1:
            node.tokens += (token,)
        else:
            self.write(node, node.parent, (*node.tokens, token))

    def remove(self, node: RadixNode) -> None:
        if node.parent is None:
            return
        assert node not in self._children
        siblings = self._children[node.parent]
        del siblings[siblings.index(node, bisect_left(siblings, node.tokens, key=_tokens_of))]
        if not siblings:
            del self._children[node.parent]
        node.parent = None

    def move_children(self, node: RadixNode, target: RadixNode) -> None:
        """Move a node's children to `target`, which has the same tokens and no children."""
        if node in self._children:
            self._children[target] = self._children.pop(node)
            for child in self._children[target]:
                child.parent = target

    def descendants(self, namespace: Namespace) -> Iterator[RadixNode]:
        """Every page of the namespace, parents before their children."""
        stack = list(self._children.get(namespace, ()))
        while stack:
            yield (node := stack.pop())
            stack += self._children.get(node, ())
