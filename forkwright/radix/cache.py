"""The paged KV cache's page tables: prefix reuse, copy-on-write, and eviction to host memory."""

from dataclasses import dataclass, field

from forkwright.protocol.step import PAGE_TOKENS
from forkwright.radix.allocator import PageAllocator
from forkwright.radix.tree import Match, Namespace, RadixNode, RadixTree


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(eq=False, slots=True)
class PageTable:
    """One sequence's pages, holding a reference to each. The first `length` positions are computed."""

    namespace: Namespace
    nodes: list[RadixNode] = field(default_factory=list)
    length: int = 0
    claim: RadixNode | None = None
    """The partial page that the current step appends to in place."""
    source: RadixNode | None = None
    """The partial page that the current step copies. It stays referenced so that it is not evicted."""

    @property
    def pages(self) -> list[int]:
        return [node.page for node in self.nodes]


class RadixCache:
    """The prefix cache. A step calls `reserve` for slots, then `commit` for the tokens that it keeps.

    Committed slots never change. Page numbers from `page_count` up are in host memory. Pages are evicted
    there leaves first, so host pages are always the tail of a path; `reserve` copies them back.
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
            self._allocator_of(node).retain(node)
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
        """Take the pending copies to and from host memory. They must run in order, before the step."""
        moves, self._moves = self._moves, []
        return moves

    def commit(self, table: PageTable, tokens: list[int], length: int) -> None:
        """End a step with `tokens[:length]` computed. A shorter length than before is a rollback."""
        if length > table.length or table.source:
            for index in range(table.length // PAGE_TOKENS, pages_for(length)):
                start = index * PAGE_TOKENS
                self._publish(table, index, tuple(tokens[start : min(start + PAGE_TOKENS, length)]))
        self._shorten(table, length)

    def release(self, table: PageTable) -> None:
        """Release all of the table's pages, even in the middle of a step. Idempotent."""
        self._shorten(table, 0)

    def forget(self, namespace: Namespace) -> None:
        """Free the cached pages of a namespace that no table uses any longer."""
        for node in reversed(list(self._tree.descendants(namespace))):
            self._free(node)

    def _partial_page(self, table: PageTable) -> RadixNode | None:
        """The table's last page, if it is partly filled and not yet reserved for this step."""
        if table.length % PAGE_TOKENS == 0 or table.claim or table.source:
            return None
        return table.nodes[-1]

    def _must_copy(self, table: PageTable) -> bool:
        node = self._partial_page(table)
        return node is not None and (node.claimed or len(node.tokens) != table.length % PAGE_TOKENS)

    def _publish(self, table: PageTable, index: int, tokens: tuple[int, ...]) -> None:
        node = table.nodes[index]
        parent = table.nodes[index - 1] if index else table.namespace
        duplicate, shared = self._tree.closest(parent, tokens) if len(tokens) == PAGE_TOKENS else (None, 0)
        # Deduplicate full pages: two equal ones would each have children, and a match searches only one.
        if duplicate and shared == PAGE_TOKENS and duplicate.page in self._device.pages:
            self._device.retain(duplicate)
            table.nodes[index] = duplicate
            self._release(node)
            return
        self._tree.write(node, parent, tokens)
        if duplicate and shared == PAGE_TOKENS and duplicate in self._host.unused:
            self._tree.move_children(duplicate, node)
            self._free(duplicate)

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

    def _allocator_of(self, node: RadixNode) -> PageAllocator:
        return self._device if node.page < self.pages_total else self._host

    def _allocate(self) -> RadixNode:
        self._ensure_free_page(self._device)
        return RadixNode(self._device.allocate(references=1))

    def _ensure_free_page(self, allocator: PageAllocator) -> None:
        if allocator.free_count:
            return
        oldest = allocator.oldest_unused
        if allocator is self._device and self._host.available_count:
            self._move(oldest, self._host)
            self._host.unused[oldest] = None
        else:
            self._free(oldest)

    def _move(self, node: RadixNode, allocator: PageAllocator) -> None:
        self._ensure_free_page(allocator)
        source = node.page
        node.page = allocator.allocate(references=self._allocator_of(node).free(node))
        self._moves.append((source, node.page))

    def _release(self, node: RadixNode) -> None:
        self._allocator_of(node).release(node)

    def _free(self, node: RadixNode) -> None:
        self._tree.remove(node)
        self._allocator_of(node).free(node)
