"""Divides a step's attention into tasks, each a few rows against one range of KV positions.

A row's partial results are merged by their log-sum-exps. That gives both split-KV decoding (a long range is
split among tasks) and shared-prefix attention (rows of several chunks read one range in one task).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from forkwright.kernels.chunk_tables import ChunkTables, Integers, expanded
from forkwright.protocol.step import PAGE_TOKENS, CacheKind

_MIN_SHARED_PAGES = 4
_MIN_SPLIT_TOKENS = 128
"""Below these lengths, a task's result costs more to write and merge than the task saves."""

_MAX_SHARED_LEVELS = 3
"""The most nested shared prefixes per row. Deeper ones are not shared, which bounds partial results."""

_PAGE_BYTES = 4
"""Of a page's number."""


class AttentionTasks(NamedTuple):
    """Each task is the attention of some rows over the positions from its start to its stop."""

    rows: Integers
    """The rows of all tasks, concatenated."""
    row_counts: Integers
    tables: Integers
    """Position `p` is in page `ChunkTables.pages[table + p // PAGE_TOKENS]`."""
    starts: Integers
    stops: Integers


class _Member(NamedTuple):
    first_page: int
    """The index of the first page that its rows may read."""
    prefix: bytes
    """The numbers of the pages that end before the chunk's first token."""
    chunk: int


@dataclass(frozen=True)
class TaskPlanner:
    """How a bucket's attention is divided into tasks."""

    tile_rows: int
    """The most rows in a task."""
    wanted_tasks: int
    """How many tasks it takes to fill the device."""
    kind: CacheKind = CacheKind.FULL
    low_tile_rows: int = 0
    """Tasks with at most this many rows come first, since they run on a lower tile."""

    def most_tasks(self, rows: int) -> int:
        return (_MAX_SHARED_LEVELS + 1) * rows + self.wanted_tasks

    def most_results(self, rows: int) -> int:
        return (_MAX_SHARED_LEVELS + 1) * rows + self.wanted_tasks * min(rows, self.tile_rows)

    def divide(self, chunks: ChunkTables) -> AttentionTasks:
        """The tasks of each tile, longest first."""
        first_pages = (
            chunks.first_real_pages() if self.kind == CacheKind.WINDOW else np.zeros_like(chunks.starts)
        )
        own_from = first_pages.tolist()
        shared = list(self._shared_ranges(chunks, own_from))
        tasks = self._own_tasks(chunks, np.array(own_from, np.int64))
        if shared:
            tasks = AttentionTasks(*map(np.append, tasks, self._shared_tasks(chunks, shared)))
        return self._split_and_sorted(tasks)

    def _shared_ranges(
        self, chunks: ChunkTables, own_from: list[int]
    ) -> Iterator[tuple[list[int], int, int]]:
        """Yield (chunks, first page, end page) for each shared range in the prefix tree of the page tables.

        Each chunk's `own_from` is moved past what it shares. One that fills a tile gains nothing by sharing.
        """
        short = np.flatnonzero(chunks.lengths < self.tile_rows).tolist()
        prefixes = chunks.prefixes()
        members = sorted(_Member(own_from[chunk], prefixes[chunk], chunk) for chunk in short)
        stack = [(list(run), first_page, 0) for first_page, run in groupby(members, itemgetter(0))]
        while stack:
            group, done, depth = stack.pop()
            if len(group) == 1 or depth == _MAX_SHARED_LEVELS:
                continue
            shared = _common_pages(group[0].prefix, group[-1].prefix)
            if shared - done >= _MIN_SHARED_PAGES:
                yield [member.chunk for member in group], done, shared
                done, depth = shared, depth + 1
                for member in group:
                    own_from[member.chunk] = shared
            stack += [(branch, done, depth) for branch in _group_by_page(group, shared)]

    def _own_tasks(self, chunks: ChunkTables, first_pages: Integers) -> AttentionTasks:
        chunk, tile = expanded(-(-chunks.lengths // self.tile_rows))
        before = tile * self.tile_rows
        counts = np.minimum(chunks.lengths[chunk] - before, self.tile_rows)
        # A chunk's earlier rows skip the positions of its later ones, which only an image's may see.
        seen = np.where(chunks.has_images[chunk], chunks.lengths[chunk], before + counts)
        starts, stops = first_pages[chunk] * PAGE_TOKENS, chunks.starts[chunk] + seen
        return AttentionTasks(
            np.arange(len(chunks.positions)), counts, chunks.first_pages[chunk], starts, stops
        )

    def _shared_tasks(
        self, chunks: ChunkTables, ranges: Sequence[tuple[list[int], int, int]]
    ) -> AttentionTasks:
        members = np.array([chunk for group, _, _ in ranges for chunk in group])
        member, offsets = expanded(chunks.lengths[members])
        lengths, first_pages = chunks.lengths.tolist(), chunks.first_pages.tolist()
        fields = [
            (min(left, self.tile_rows), first_pages[group[0]], start * PAGE_TOKENS, stop * PAGE_TOKENS)
            for group, start, stop in ranges
            for left in range(sum(map(lengths.__getitem__, group)), 0, -self.tile_rows)
        ]
        return AttentionTasks(chunks.first_rows[members[member]] + offsets, *np.array(fields).T)

    def _split_and_sorted(self, tasks: AttentionTasks) -> AttentionTasks:
        """Long tasks are split by their KV range, until there are enough to fill the device."""
        lengths = tasks.stops - tasks.starts
        longest = max(-(-int(lengths.sum()) // self.wanted_tasks), _MIN_SPLIT_TOKENS)
        steps = -(-lengths // (-(-lengths // longest) * PAGE_TOKENS)) * PAGE_TOKENS
        task, piece = expanded(-(-lengths // steps))
        starts = tasks.starts[task] + piece * steps[task]
        stops = np.minimum(starts + steps[task], tasks.stops[task])
        order = np.lexsort((starts - stops, tasks.row_counts[task] > self.low_tile_rows))
        task = task[order]
        owner, offsets = expanded(tasks.row_counts[task])
        rows = tasks.rows[(tasks.row_counts.cumsum() - tasks.row_counts)[task][owner] + offsets]
        return AttentionTasks(rows, tasks.row_counts[task], tasks.tables[task], starts[order], stops[order])


def _group_by_page(members: list[_Member], index: int) -> Iterator[list[_Member]]:
    """The runs of several sorted chunks that have the same prefix page at `index`."""
    place = slice(index * _PAGE_BYTES, (index + 1) * _PAGE_BYTES)
    runs = (list(run) for page, run in groupby(members, lambda member: member.prefix[place]) if page)
    return (run for run in runs if len(run) > 1)


def _common_pages(first: bytes, second: bytes) -> int:
    """Read as big-endian integers, their highest differing bit is in the first page that differs."""
    length = min(len(first), len(second))
    difference = int.from_bytes(first[:length]) ^ int.from_bytes(second[:length])
    return (8 * length - difference.bit_length()) // (8 * _PAGE_BYTES)
