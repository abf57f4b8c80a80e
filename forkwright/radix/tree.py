"""A radix tree over tokens, whose edges are pages.

Pages are aligned to positions, so an edge never has to be split: sequences that part ways inside a page
have sibling pages that start alike. Siblings are kept sorted, which puts the one that shares most with a
query next to the query's own place, and so a match is exact to the token at the price of a bisection.
"""

from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from forkwright.protocol.step import PAGE_TOKENS

_tokens_of = attrgetter("tokens")


class Namespace(NamedTuple):
    """Everything besides the tokens that decides who may share a page."""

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
    """A first page hangs from its namespace. A page that is not in the tree yet has no parent."""
    claimed: bool = False
    """Whether a sequence is appending to the page in the current step."""


class Match(NamedTuple):
    """The pages that hold a prefix. The last one may hold other tokens after it."""

    nodes: list[RadixNode]
    length: int


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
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
        return Match(nodes, length)

    def closest(self, parent: RadixNode | Namespace, tokens: tuple[int, ...]) -> tuple[RadixNode | None, int]:
        """The child that shares the longest start with `tokens`, and that length."""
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
        """Record what the page holds now."""
        self.remove(node)
        node.parent, node.tokens = parent, tokens
        insort(self._children.setdefault(parent, []), node, key=_tokens_of)

    def remove(self, node: RadixNode) -> None:
        if node.parent is None:
            return
        assert node not in self._children
        siblings = self._children[node.parent]
        del siblings[siblings.index(node, bisect_left(siblings, node.tokens, key=_tokens_of))]
        if not siblings:
            del self._children[node.parent]
        node.parent = None

    def hand_over(self, node: RadixNode, heir: RadixNode) -> None:
        """Give a page's children to an equal page, which has none."""
        if node in self._children:
            self._children[heir] = self._children.pop(node)
            for child in self._children[heir]:
                child.parent = heir

    def descendants(self, namespace: Namespace) -> Iterator[RadixNode]:
        """Every page of the namespace, parents before their children."""
        stack = list(self._children.get(namespace, ()))
        while stack:
            yield (node := stack.pop())
            stack += self._children.get(node, ())
