"""Page numbers and their reference counts."""

from collections import OrderedDict

from forkwright.radix.tree import RadixNode


class PageAllocator:
    """Allocates pages, reusing freed ones first so that the KV store commits memory only as needed."""

    def __init__(self, pages: range) -> None:
        self.pages = pages
        # In LRU order. A table holds a whole path and releases it leaf first, so the oldest entry is a leaf.
        self.unused: OrderedDict[RadixNode, None] = OrderedDict()
        self._references: dict[int, int] = {}
        self._freed: list[int] = []

    @property
    def free_count(self) -> int:
        return len(self.pages) - len(self._references)

    @property
    def available_count(self) -> int:
        return self.free_count + len(self.unused)

    @property
    def oldest_unused(self) -> RadixNode:
        return next(iter(self.unused))

    def allocate(self, references: int) -> int:
        page = self._freed.pop() if self._freed else self.pages[len(self._references)]
        self._references[page] = references
        return page

    def retain(self, node: RadixNode) -> None:
        self._references[node.page] += 1
        self.unused.pop(node, None)

    def release(self, node: RadixNode) -> None:
        """Drop a reference. An unreferenced page that is in the tree stays cached until it is evicted."""
        assert self._references[node.page]
        self._references[node.page] -= 1
        if self._references[node.page]:
            return
        if node.parent is None:
            self.free(node)
        else:
            self.unused[node] = None

    def free(self, node: RadixNode) -> int:
        """Free the node's page, and return the reference count that it had."""
        self.unused.pop(node, None)
        self._freed.append(node.page)
        return self._references.pop(node.page)
