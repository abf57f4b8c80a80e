"""The paged KV cache's page tables: prefix reuse, copy-on-write, and eviction to host memory."""

from collections.abc import Collection
from typing import Any

from forkwright.protocol.step import PAGE_TOKENS, CacheKind, CacheLayout, StepPlan
from forkwright.radix.groups import CheckpointedGroup
from forkwright.radix.pool import PagePool
from forkwright.radix.states import StateGroup
from forkwright.radix.table import PageTable, pages_for
from forkwright.radix.tree import Match, Namespace, RadixNode, RadixTree
from forkwright.radix.windows import WindowGroup


class RadixCache:
    """The prefix cache. A step calls `reserve` for slots, then `commit` for the tokens that it keeps.

    The tree's nodes are the full-attention layers' pages, and the other groups hang theirs on it. Committed
    slots never change. A table holds a whole path and releases it leaf first, so nodes are evicted leaves
    first, and those in host memory are always the tail of a path. `reserve` copies them back.
    """

    def __init__(self, layout: CacheLayout, step_tokens: int) -> None:
        self.layout = layout
        self.pool: PagePool[RadixNode] = PagePool(layout, CacheKind.FULL, self._remove)
        self.windows = WindowGroup(layout, step_tokens) if layout.pages.window else None
        self.states = StateGroup(layout) if layout.pages.recurrent else None
        self._groups: list[CheckpointedGroup] = [group for group in (self.windows, self.states) if group]
        self._tree = RadixTree()
        self._copies: list[tuple[int, int]] = []

    @property
    def needs_checkpoints(self) -> bool:
        return bool(self._groups)

    @property
    def pools(self) -> list[PagePool[Any]]:
        return [self.pool, *(group.pool for group in self._groups)]

    @property
    def bytes_held(self) -> int:
        return sum((pool.in_use + pool.cached) * self.layout.page_bytes[pool.kind] for pool in self.pools)

    def match(self, namespace: Namespace, tokens: list[int], limit: int) -> Match:
        """The longest prefix of `tokens[:limit]` from which every group can resume."""
        match = self._tree.match(namespace, tokens, limit)
        if not self._groups:
            return match
        length, previous = match.length, None
        while length != previous:
            previous = length
            for group in self._groups:
                length = group.last_checkpoint(namespace, match.nodes, length)
        return Match(match.nodes[: pages_for(length)], length, match.seen)

    def acquire(self, namespace: Namespace, match: Match) -> PageTable:
        table = PageTable(namespace)
        self._resume(table, match)
        return table

    def acquire_for_import(self, namespace: Namespace, nodes: list[RadixNode], length: int) -> PageTable:
        """A table of full pages, which reserves only a checkpoint at `length` in the other groups."""
        for node in nodes:
            self.pool.retain(node)
        first_page = self.windows.visible_pages(length).start if self.windows else 0
        return PageTable(namespace, list(nodes), len(nodes) * PAGE_TOKENS, imported_from=first_page)

    def has_room(self, table: PageTable, length: int) -> bool:
        """Whether enough pages are available in every pool for the table to grow to `length`."""
        needed = pages_for(length) - len(table.nodes) + self._must_copy(table) + len(self._on_host(table))
        return needed <= self.pool.available and all(
            group.pages_needed(table, length) <= group.pool.available for group in self._groups
        )

    def reserve(self, table: PageTable, length: int) -> None:
        """Make the slots up to `length` writable, once the step's `take_copies` have run."""
        for group in self._groups:
            group.reserve(table, length)
        self._reserve_nodes(table, length)

    def reserve_in_place(self, table: PageTable) -> bool:
        """Reserve one more slot if that takes no page, as for most tokens. It is `reserve`, but quicker."""
        slot = table.length % PAGE_TOKENS
        if self._groups or not slot or len(table.numbers) != len(table.nodes):
            return False
        if (node := table.nodes[-1]).claimed or len(node.tokens) != slot:
            return False
        node.claimed, table.claim = True, node
        return True

    def take_copies(self) -> StepPlan:
        """A plan without chunks, which holds the copies and moves that reservations have made necessary."""
        plan = StepPlan([], [], self._copies, page_moves=[m for pool in self.pools for m in pool.moves])
        self._copies = []
        for pool in self.pools:
            pool.moves.clear()
        if self.windows:
            plan.window_copies, self.windows.copies = self.windows.copies, []
        return plan

    def commit(
        self, table: PageTable, tokens: list[int], length: int, checkpoints: Collection[int] = ()
    ) -> None:
        """End a step with `tokens[:length]` computed, and keep `checkpoints`, which are at most `length`.

        A shorter length than before is a rollback. If a group cannot go on from there, the table goes further
        back, to the last checkpoint.
        """
        if (node := table.claim) and length == table.length + 1 and self._fits_in_place(table):
            self._tree.append(node, tokens[length - 1])
            node.claimed, table.claim, table.length = False, None, length
            return
        if length > table.length or table.source:
            for index in range(table.length // PAGE_TOKENS, pages_for(length)):
                start = index * PAGE_TOKENS
                self._publish(table, index, tuple(tokens[start : min(start + PAGE_TOKENS, length)]))
        can_go_on = [group.commit(table, length, checkpoints) for group in self._groups]
        self._shorten(table, length)
        if not all(can_go_on):
            self.release(table)
            self._resume(table, self.match(table.namespace, tokens, length))

    def park(self, table: PageTable) -> None:
        """Let other sequences resume where the table ends. It keeps its pages, but can take no more steps."""
        for group in self._groups:
            group.checkpoint(table)
        if self.states:  # Holding on to it would make costlier checkpoints go first.
            self.states.release(table)

    def release(self, table: PageTable) -> None:
        """Release all of the table's pages, even in the middle of a step. Idempotent."""
        self.park(table)
        for group in self._groups:
            group.release(table)
        self._shorten(table, 0)

    def forget(self, namespace: Namespace) -> None:
        """Free the cached pages of a namespace that no table uses any longer."""
        for node in reversed(list(self._tree.descendants(namespace))):
            self.pool.drop(node)
        for group in self._groups:
            group.forget(namespace)

    def _resume(self, table: PageTable, match: Match) -> None:
        table.nodes, table.length = list(match.nodes), match.length
        for node in match.nodes:
            self.pool.retain(node)
        for group in self._groups:
            group.acquire(table)

    def _reserve_nodes(self, table: PageTable, length: int) -> None:
        for node in self._on_host(table):
            self.pool.restore(node)
        if self._must_copy(table):
            table.source, table.nodes[-1] = table.nodes[-1], RadixNode(self.pool.allocate())
            self._copies.append((table.source.page, table.nodes[-1].page))
            del table.numbers[len(table.nodes) - 1 :]
        elif self._partial_page(table):
            table.claim = table.nodes[-1]
            table.claim.claimed = True
        while len(table.nodes) < pages_for(length):
            table.nodes.append(RadixNode(self.pool.allocate()))
        table.numbers.extend(node.page for node in table.nodes[len(table.numbers) :])

    def _fits_in_place(self, table: PageTable) -> bool:
        """Whether one more token leaves the claimed page partial, with nothing else to commit or release."""
        return not self._groups and table.nodes[-1] is table.claim and (table.length + 1) % PAGE_TOKENS > 0

    def _partial_page(self, table: PageTable) -> RadixNode | None:
        """The table's last page, if it is partly filled and not yet reserved for this step."""
        if table.length % PAGE_TOKENS == 0 or table.claim or table.source:
            return None
        return table.nodes[-1]

    def _must_copy(self, table: PageTable) -> bool:
        node = self._partial_page(table)
        return node is not None and not node.ends_unclaimed_at(table.length % PAGE_TOKENS)

    def _publish(self, table: PageTable, index: int, tokens: tuple[int, ...]) -> None:
        node = table.nodes[index]
        parent = table.nodes[index - 1] if index else table.namespace
        duplicate, shared = self._tree.closest(parent, tokens) if len(tokens) == PAGE_TOKENS else (None, 0)
        # Deduplicate full pages: two equal ones would each have children, and a match searches only one.
        if duplicate and shared == PAGE_TOKENS and not self.pool.is_on_host(duplicate):
            self.pool.retain(duplicate)
            table.nodes[index] = duplicate
            del table.numbers[index:]
            self.pool.release(node)
            return
        self._tree.write(node, parent, tokens)
        if duplicate and shared == PAGE_TOKENS and self.pool.is_unused(duplicate):
            self._tree.move_children(duplicate, node)
            self.pool.drop(duplicate)

    def _shorten(self, table: PageTable, length: int) -> None:
        if table.claim:
            table.claim.claimed = False
        if table.source:
            self.pool.release(table.source)
        table.claim = table.source = None
        while len(table.nodes) > pages_for(length):
            self.pool.release(table.nodes.pop())
            del table.numbers[len(table.nodes) :]
        table.length = length

    def _on_host(self, table: PageTable) -> list[RadixNode]:
        first = len(table.nodes)
        while first and self.pool.is_on_host(table.nodes[first - 1]):
            first -= 1
        return table.nodes[first:]

    def _remove(self, node: RadixNode) -> None:
        self._tree.remove(node)
        for group in self._groups:
            group.forget(node)
