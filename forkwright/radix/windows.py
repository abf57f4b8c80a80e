"""The sliding-window layers' pages. Those behind a sequence's window are freed, except at checkpoints."""

from collections.abc import Collection

from forkwright.protocol.step import PAGE_TOKENS, CacheKind, CacheLayout
from forkwright.radix.pool import PagePool
from forkwright.radix.table import PageTable, WindowPage, pages_for
from forkwright.radix.tree import Namespace, RadixNode

_MARGIN_TOKENS = 64
"""Held behind the window, so that a short rollback or a prompt that differs near its end still resumes."""


def window_span(window: int, step_tokens: int) -> int:
    """The most window pages that one sequence holds, with one for a copy-on-write."""
    return pages_for(window + _MARGIN_TOKENS + step_tokens) + 2


class WindowGroup:
    def __init__(self, layout: CacheLayout, step_tokens: int) -> None:
        self.pool: PagePool[WindowPage] = PagePool(layout, CacheKind.WINDOW, self._unlink)
        self.copies: list[tuple[int, int]] = []
        self._window = layout.window
        self._span = window_span(layout.window, step_tokens)
        self._pages: dict[RadixNode, WindowPage] = {}

    @property
    def holds_any_length(self) -> bool:
        return self.pool.total >= self._span

    def visible_pages(self, length: int) -> range:
        """The indices of the pages that the token after `length` others reads or appends to."""
        return range(max(length + 1 - self._window, 0) // PAGE_TOKENS, pages_for(length))

    def last_checkpoint(self, namespace: Namespace, nodes: list[RadixNode], limit: int) -> int:
        length = limit
        while (gap := self._last_missing(nodes, length)) is not None:
            length = gap * PAGE_TOKENS
        return length

    def acquire(self, table: PageTable) -> None:
        for index in self.visible_pages(table.length):
            table.window[index] = self._pages[table.nodes[index]]
            self.pool.retain(table.window[index])

    def pages_needed(self, table: PageTable, length: int) -> int:
        """A long prompt needs no more than its window and one step at a time."""
        new = pages_for(length) - self._end(table) + self._must_copy(table)
        on_host = sum(map(self.pool.is_on_host, table.window.values()))
        return min(new, self._span - len(table.window)) + on_host

    def reserve(self, table: PageTable, length: int) -> None:
        for page in table.window.values():
            self.pool.restore(page)
        if self._must_copy(table):
            last = table.length // PAGE_TOKENS
            table.window_source, table.window[last] = table.window[last], WindowPage(self.pool.allocate())
            self.copies.append((table.window_source.page, table.window[last].page))
        for index in range(self._end(table), pages_for(length)):
            table.window[index] = WindowPage(self.pool.allocate())

    def commit(self, table: PageTable, length: int, checkpoints: Collection[int]) -> bool:
        if length > table.length or table.window_source:
            first = table.length // PAGE_TOKENS if table.imported_from is None else table.imported_from
            for index in range(first, pages_for(length)):
                self._link(table, index)
        for position in checkpoints:
            self._keep_cached(table, position)
        self._release_outside(table, self._held_pages(length))
        return length >= table.length or all(index in table.window for index in self.visible_pages(length))

    def checkpoint(self, table: PageTable) -> None:
        self._keep_cached(table, table.length)

    def release(self, table: PageTable) -> None:
        self._release_outside(table, range(0))

    def forget(self, parent: RadixNode | Namespace) -> None:
        if isinstance(parent, RadixNode) and parent in self._pages:
            self.pool.drop(self._pages[parent])

    def _last_missing(self, nodes: list[RadixNode], length: int) -> int | None:
        visible = reversed(self.visible_pages(length))
        return next((index for index in visible if nodes[index] not in self._pages), None)

    def _held_pages(self, length: int) -> range:
        return range(self.visible_pages(length - _MARGIN_TOKENS).start, pages_for(length))

    def _end(self, table: PageTable) -> int:
        if table.window:
            return next(reversed(table.window)) + 1
        return pages_for(table.length) if table.imported_from is None else table.imported_from

    def _must_copy(self, table: PageTable) -> bool:
        """A partial page is appended to in place only together with its node's own page."""
        last, rest = divmod(table.length, PAGE_TOKENS)
        if not rest or table.window_source:
            return False
        node = table.nodes[last]
        is_ours = table.claim is node or node.ends_unclaimed_at(rest)
        return not is_ours or table.window[last].node is not node

    def _link(self, table: PageTable, index: int) -> None:
        """Let other sequences find a page that the table has written."""
        node, own = table.nodes[index], table.window[index]
        known = self._pages.get(node)
        if known and known.is_full and not self.pool.is_on_host(known):
            self.pool.retain(known)
            table.window[index] = known
            self.pool.release(own)
            return
        is_cached = own.is_cached or bool(known and known.is_cached)
        self._unlink(own)
        self.forget(node)
        own.node, own.is_full, own.is_cached = node, len(node.tokens) == PAGE_TOKENS, is_cached
        self._pages[node] = own

    def _unlink(self, page: WindowPage) -> None:
        if page.node:
            del self._pages[page.node]
        page.node, page.is_cached = None, False

    def _keep_cached(self, table: PageTable, position: int) -> None:
        for index in self._held_pages(position):
            if (page := table.window.get(index)) and page.node:
                page.is_cached = True

    def _release_outside(self, table: PageTable, kept: range) -> None:
        if table.window_source:
            self.pool.release(table.window_source)
            table.window_source = None
        while table.window and (last := next(reversed(table.window))) >= kept.stop:
            self.pool.release(table.window.pop(last))
        while table.window and (first := next(iter(table.window))) < kept.start:
            self.pool.release(table.window.pop(first))
