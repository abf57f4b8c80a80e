"""Sequences' views of shared pages: reuse, copy-on-write, and eviction to host memory."""

from dataclasses import dataclass, field

from forkwright.protocol.step import PAGE_TOKENS
from forkwright.radix.allocator import PageAllocator
from forkwright.radix.tree import Match, Namespace, RadixNode, RadixTree


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(eq=False, slots=True)
class PageTable:
    """One sequence's pages, a reference to each. The first `length` positions are computed."""

    namespace: Namespace
    nodes: list[RadixNode] = field(default_factory=list)
    length: int = 0
    claim: RadixNode | None = None
    """The partial page that the current step appends to in place."""
    source: RadixNode | None = None
    """The partial page that the current step copies; held so that nothing overwrites it meanwhile."""

    @property
    def pages(self) -> list[int]:
        return [node.page for node in self.nodes]


class RadixCache:
    """A step first `reserve`s slots, then `commit`s the tokens it keeps. Committed slots never change.

    Numbers from `page_count` up name pages in host memory. Evicted pages go there, leaves first, so they
    are the far end of any path; `reserve` brings them back.
    """

    def __init__(self, page_count: int, host_page_count: int = 0) -> None:
        self.pages_total = page_count
        self._device = PageAllocator(range(page_count))
        self._host = PageAllocator(range(page_count, page_count + host_page_count))
        self._tree = RadixTree()
        self._moves: list[tuple[int, int]] = []

    @property
    def pages_cached(self) -> int:
        return len(self._device.unused)

    @property
    def pages_available(self) -> int:
        return self._device.available_count

    @property
    def pages_in_use(self) -> int:
        return self.pages_total - self.pages_available

    def match(self, namespace: Namespace, tokens: list[int], limit: int) -> Match:
        return self._tree.match(namespace, tokens, limit)

    def acquire(self, namespace: Namespace, match: Match) -> PageTable:
        for node in match.nodes:
            self._pool_of(node).retain(node)
        return PageTable(namespace, list(match.nodes), match.length)

    def pages_needed(self, table: PageTable, length: int) -> int:
        """How many available pages `reserve` would take."""
        return pages_for(length) - len(table.nodes) + self._must_copy(table) + len(self._on_host(table))

    def reserve(self, table: PageTable, length: int) -> tuple[int, int] | None:
        """Make the slots up to `length` writable. Returns the page copy that must come first, if any."""
        for node in self._on_host(table):
            self._move(node, self._device)
        copy = None
        if self._must_copy(table):
            table.source, table.nodes[-1] = table.nodes[-1], self._allocate()
            copy = table.source.page, table.nodes[-1].page
        elif self._partial_page(table):
            table.claim = table.nodes[-1]
            table.claim.claimed = True
        while len(table.nodes) < pages_for(length):
            table.nodes.append(self._allocate())
        return copy

    def take_moves(self) -> list[tuple[int, int]]:
        """The copies to and from host memory that must be made, in order, before any page is touched."""
        moves, self._moves = self._moves, []
        return moves

    def commit(self, table: PageTable, tokens: list[int], length: int) -> None:
        """End a step with `tokens[:length]` computed. A shorter length than before is a rewind."""
        if length > table.length or table.source:
            for index in range(table.length // PAGE_TOKENS, pages_for(length)):
                start = index * PAGE_TOKENS
                self._publish(table, index, tuple(tokens[start : min(start + PAGE_TOKENS, length)]))
        self._shorten(table, length)

    def release(self, table: PageTable) -> None:
        """Let go of every page, in whatever state the table is. Harmless to repeat."""
        self._shorten(table, 0)

    def forget(self, namespace: Namespace) -> None:
        """Free the cached pages of a namespace that no table uses any longer."""
        for node in reversed(list(self._tree.descendants(namespace))):
            self._free(node)

    def _partial_page(self, table: PageTable) -> RadixNode | None:
        """The page that the next position falls in, if it is begun and not reserved already."""
        if table.length % PAGE_TOKENS == 0 or table.claim or table.source:
            return None
        return table.nodes[-1]

    def _must_copy(self, table: PageTable) -> bool:
        node = self._partial_page(table)
        return node is not None and (node.claimed or len(node.tokens) != table.length % PAGE_TOKENS)

    def _publish(self, table: PageTable, index: int, tokens: tuple[int, ...]) -> None:
        node = table.nodes[index]
        parent = table.nodes[index - 1] if index else table.namespace
        twin, shared = self._tree.closest(parent, tokens) if len(tokens) == PAGE_TOKENS else (None, 0)
        # Two equal full pages would split their descendants between them, and hide half from a match.
        if twin and shared == PAGE_TOKENS and twin.page in self._device.pages:
            self._device.retain(twin)
            table.nodes[index] = twin
            self._release(node)
            return
        self._tree.write(node, parent, tokens)
        if twin and shared == PAGE_TOKENS and twin in self._host.unused:
            self._tree.hand_over(twin, node)
            self._free(twin)

    def _shorten(self, table: PageTable, length: int) -> None:
        if table.claim:
            table.claim.claimed = False
        if table.source:
            self._release(table.source)
        table.claim = table.source = None
        while len(table.nodes) > pages_for(length):
            self._release(table.nodes.pop())
        table.length = length

    def _on_host(self, table: PageTable) -> list[RadixNode]:
        first = len(table.nodes)
        while first and table.nodes[first - 1].page in self._host.pages:
            first -= 1
        return table.nodes[first:]

    def _pool_of(self, node: RadixNode) -> PageAllocator:
        return self._device if node.page < self.pages_total else self._host

    def _allocate(self) -> RadixNode:
        self._make_free(self._device)
        return RadixNode(self._device.allocate(references=1))

    def _make_free(self, pool: PageAllocator) -> None:
        if pool.free_count:
            return
        oldest = pool.oldest_unused
        if pool is self._device and self._host.available_count:
            self._move(oldest, self._host)
            self._host.unused[oldest] = None
        else:
            self._free(oldest)

    def _move(self, node: RadixNode, pool: PageAllocator) -> None:
        self._make_free(pool)
        source = node.page
        node.page = pool.allocate(references=self._pool_of(node).free(node))
        self._moves.append((source, node.page))

    def _release(self, node: RadixNode) -> None:
        self._pool_of(node).release(node)

    def _free(self, node: RadixNode) -> None:
        self._tree.remove(node)
        self._pool_of(node).free(node)
