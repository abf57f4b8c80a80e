"""Divides a step's attention into tasks: a few rows against one stretch of positions.

A row's results from all its tasks are merged by their log-sum-exps. That one device gives split-KV decoding
(a long stretch is cut up) and shared-prefix attention (rows of several chunks read one stretch together).
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from operator import attrgetter
from typing import NamedTuple

from forkwright.protocol.step import PAGE_TOKENS, Chunk

_LEAST_SHARED_PAGES = 4
_LEAST_PIECE = 128
"""Below these lengths, a task's result costs more to write and merge than the task saves."""

_MOST_SHARED_STRETCHES = 3
"""For one row. Deeper forks read the rest each for itself, which bounds the memory for results."""


class AttentionTask(NamedTuple):
    rows: Sequence[int]
    table: int
    """Position `p` is in page `tables[table + p // PAGE_TOKENS]`."""
    start: int
    stop: int


class _Reader(NamedTuple):
    chunk: Chunk
    rows: range
    past: list[int]
    """The pages that lie wholly before the chunk."""


@dataclass(frozen=True)
class Division:
    tile_rows: int
    """The most rows in a task."""
    wanted_tasks: int
    """How many keep the device busy."""

    def most_tasks(self, rows: int) -> int:
        return (_MOST_SHARED_STRETCHES + 1) * rows + self.wanted_tasks

    def most_results(self, rows: int) -> int:
        return (_MOST_SHARED_STRETCHES + 1) * rows + self.wanted_tasks * min(rows, self.tile_rows)

    def divide(self, chunks: list[Chunk]) -> tuple[list[AttentionTask], list[int]]:
        """The tasks, longest first, and the page tables that they read, end to end."""
        tasks: list[AttentionTask] = []
        tables: list[int] = []
        for readers, start, stop in self._stretches(chunks):
            table = len(tables) - start // PAGE_TOKENS
            tables += readers[0].chunk.pages[start // PAGE_TOKENS : -(-stop // PAGE_TOKENS)]
            rows = [row for reader in readers for row in reader.rows]
            for first in range(0, len(rows), self.tile_rows):
                # A chunk's earlier rows see nothing of its later ones.
                later = max(len(rows) - first - self.tile_rows, 0) if len(readers) == 1 else 0
                tasks.append(AttentionTask(rows[first : first + self.tile_rows], table, start, stop - later))
        longest = max(-(-sum(task.stop - task.start for task in tasks) // self.wanted_tasks), _LEAST_PIECE)
        pieces = [piece for task in tasks for piece in _cut(task, longest)]
        return sorted(pieces, key=lambda task: task.start - task.stop), tables

    def _stretches(self, chunks: list[Chunk]) -> Iterator[tuple[list[_Reader], int, int]]:
        """Walk the tree that the chunks' page tables make. A chunk that fills a tile gains nothing by it."""
        ends = accumulate(len(chunk.tokens) for chunk in chunks)
        readers = [
            _Reader(chunk, range(end - len(chunk.tokens), end), chunk.pages[: chunk.start // PAGE_TOKENS])
            for chunk, end in zip(chunks, ends, strict=True)
        ]
        short = sorted((one for one in readers if len(one.rows) < self.tile_rows), key=attrgetter("past"))
        groups = [[one] for one in readers if len(one.rows) >= self.tile_rows] + _split(short, 0)
        stack = [(group, 0, 0) for group in groups]
        while stack:
            group, done, depth = stack.pop()
            if len(group) == 1:
                yield group, done * PAGE_TOKENS, group[0].chunk.start + len(group[0].rows)
                continue
            shared = _common_length(group[0].past, group[-1].past)
            if shared - done >= _LEAST_SHARED_PAGES and depth < _MOST_SHARED_STRETCHES:
                yield group, done * PAGE_TOKENS, shared * PAGE_TOKENS
                done, depth = shared, depth + 1
            stack += [(branch, done, depth) for branch in _split(group, shared)]


def _split(readers: list[_Reader], index: int) -> list[list[_Reader]]:
    """Sorted readers by their page at `index`. One that has no such page goes alone."""
    runs = groupby(readers, lambda reader: reader.past[index : index + 1] or reader.rows.start)
    return [list(run) for _, run in runs]


def _common_length(first: list[int], second: list[int]) -> int:
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect_left(lengths, True, key=lambda length: first[:length] != second[:length])


def _cut(task: AttentionTask, longest: int) -> list[AttentionTask]:
    length = task.stop - task.start
    if length <= longest:
        return [task]
    pages = -(-length // (-(-length // longest) * PAGE_TOKENS))
    starts = range(task.start, task.stop, pages * PAGE_TOKENS)
    return [
        AttentionTask(task.rows, task.table, start, min(start + starts.step, task.stop)) for start in starts
    ]
