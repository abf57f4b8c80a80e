"""Divides a step's attention into tasks, each a few rows against one range of KV positions.

A row's partial results are merged by their log-sum-exps. That gives both split-KV decoding (a long range is
split among tasks) and shared-prefix attention (rows of several chunks read one range in one task).
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, compress, count, groupby
from operator import attrgetter
from typing import NamedTuple

from forkwright.protocol.step import PAGE_TOKENS, CacheKind, Chunk

_MIN_SHARED_PAGES = 4
_MIN_SPLIT_TOKENS = 128
"""Below these lengths, a task's result costs more to write and merge than the task saves."""

_MAX_SHARED_LEVELS = 3
"""The most nested shared prefixes per row. Deeper ones are not shared, which bounds partial results."""


class AttentionTask(NamedTuple):
    rows: Sequence[int]
    """Attention of `rows` over the positions from `start` to `stop`."""
    table: int
    """Position `p` is in page `tables[table + p // PAGE_TOKENS]`."""
    start: int
    stop: int


class _ChunkRows(NamedTuple):
    chunk: Chunk
    rows: range
    prefix_pages: list[int]
    """The pages that end before the chunk's first token."""
    first_page: int
    """The index of the first page that its rows may read."""


@dataclass(frozen=True)
class TaskPlanner:
    """How a bucket's attention is divided into tasks."""

    tile_rows: int
    """The most rows in a task."""
    wanted_tasks: int
    """How many tasks it takes to fill the device."""
    kind: CacheKind = CacheKind.FULL

    def most_tasks(self, rows: int) -> int:
        return (_MAX_SHARED_LEVELS + 1) * rows + self.wanted_tasks

    def most_results(self, rows: int) -> int:
        return (_MAX_SHARED_LEVELS + 1) * rows + self.wanted_tasks * min(rows, self.tile_rows)

    def divide(self, chunks: list[Chunk]) -> tuple[list[AttentionTask], list[int]]:
        """Returns the tasks, longest first, and the page tables that they read, concatenated."""
        tasks: list[AttentionTask] = []
        tables: list[int] = []
        for members, start, stop in self._kv_ranges(chunks):
            table = len(tables) - start // PAGE_TOKENS
            tables += members[0].chunk.pages_of(self.kind)[start // PAGE_TOKENS : -(-stop // PAGE_TOKENS)]
            rows = [row for member in members for row in member.rows]
            for first in range(0, len(rows), self.tile_rows):
                # A chunk's earlier rows skip the positions of its later ones, which only an image's may see.
                is_causal = len(members) == 1 and not members[0].chunk.images
                later = max(len(rows) - first - self.tile_rows, 0) if is_causal else 0
                tasks.append(AttentionTask(rows[first : first + self.tile_rows], table, start, stop - later))
        longest = max(
            -(-sum(task.stop - task.start for task in tasks) // self.wanted_tasks), _MIN_SPLIT_TOKENS
        )
        pieces = [piece for task in tasks for piece in _split_kv(task, longest)]
        return sorted(pieces, key=lambda task: task.start - task.stop), tables

    def _kv_ranges(self, chunks: list[Chunk]) -> Iterator[tuple[list[_ChunkRows], int, int]]:
        """Yield (chunks, start, stop) for each KV range in the prefix tree of the page tables.

        A chunk that fills a tile by itself gains nothing from sharing, so it gets a range of its own.
        """
        ends = accumulate(len(chunk.tokens) for chunk in chunks)
        members = [self._chunk_rows(chunk, end) for chunk, end in zip(chunks, ends, strict=True)]
        short = sorted(
            (member for member in members if len(member.rows) < self.tile_rows),
            key=attrgetter("first_page", "prefix_pages"),
        )
        groups = [[member] for member in members if len(member.rows) >= self.tile_rows]
        groups += [list(run) for _, run in groupby(short, attrgetter("first_page"))]
        stack = [(group, group[0].first_page, 0) for group in groups]
        while stack:
            group, done, depth = stack.pop()
            if len(group) == 1:
                yield group, done * PAGE_TOKENS, group[0].chunk.start + len(group[0].rows)
                continue
            shared = _common_length(group[0].prefix_pages, group[-1].prefix_pages)
            if shared - done >= _MIN_SHARED_PAGES and depth < _MAX_SHARED_LEVELS:
                yield group, done * PAGE_TOKENS, shared * PAGE_TOKENS
                done, depth = shared, depth + 1
            stack += [(branch, done, depth) for branch in _group_by_page(group, shared)]

    def _chunk_rows(self, chunk: Chunk, end_row: int) -> _ChunkRows:
        prefix_pages, first_page = chunk.pages_of(self.kind)[: chunk.start // PAGE_TOKENS], 0
        if self.kind == CacheKind.WINDOW:
            # Pages behind the window are given as 0. The last of these may be the real page 0, so it stays
            # in the range: the kernel, which knows the window, loads nothing from before it.
            first_page = max(next(compress(count(), prefix_pages), len(prefix_pages)) - 1, 0)
        return _ChunkRows(chunk, range(end_row - len(chunk.tokens), end_row), prefix_pages, first_page)


def _group_by_page(members: list[_ChunkRows], index: int) -> list[list[_ChunkRows]]:
    """Group sorted chunks by their prefix page at `index`. A chunk without one forms its own group."""
    runs = groupby(members, lambda member: member.prefix_pages[index : index + 1] or member.rows.start)
    return [list(run) for _, run in runs]


def _common_length(first: list[int], second: list[int]) -> int:
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect_left(lengths, True, key=lambda length: first[:length] != second[:length])


def _split_kv(task: AttentionTask, longest: int) -> list[AttentionTask]:
    length = task.stop - task.start
    if length <= longest:
        return [task]
    pages = -(-length // (-(-length // longest) * PAGE_TOKENS))
    starts = range(task.start, task.stop, pages * PAGE_TOKENS)
    return [
        AttentionTask(task.rows, task.table, start, min(start + starts.step, task.stop)) for start in starts
    ]
