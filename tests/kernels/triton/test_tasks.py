"""How attention is divided. This is plain Python, so it can be tried on far larger steps than the kernels."""

from collections import namedtuple
from itertools import count, islice
from random import Random

import pytest

from forkwright.kernels.chunk_tables import ChunkTables
from forkwright.kernels.triton.tasks import TaskPlanner
from forkwright.protocol.step import PAGE_TOKENS, CacheKind, Chunk
from forkwright.radix import pages_for

Task = namedtuple("Task", "rows table start stop")


def divide(division, chunks):
    tables = ChunkTables(chunks, division.kind, None)
    found = division.divide(tables)
    rows = iter(found.rows.tolist())
    tasks = [Task(list(islice(rows, size)), *rest) for size, *rest in zip(*found[1:], strict=True)]
    return tasks, tables.pages.tolist()


def forest(rng):
    """Chunks, each of which forks from an earlier one's pages or from nothing."""
    fresh, chunks = count(), []
    for _ in range(rng.choice([1, 3, 40])):
        parent = rng.choice([Chunk([], 0, []), *chunks[-3:]])
        pages = parent.pages[: max(parent.start // PAGE_TOKENS - rng.choice([0, 0, 2]), 0)]
        start, rows = len(pages) * PAGE_TOKENS + rng.choice([0, 5, 70, 900]), rng.choice([1, 1, 1, 3, 16, 50])
        pages += [next(fresh) for _ in range(pages_for(start + rows) - len(pages))]
        chunks.append(Chunk([0] * rows, start, pages))
    return rng.sample(chunks, len(chunks))


@pytest.mark.parametrize("seed", range(60))
def test_each_row_reads_each_of_its_positions_once_and_the_buffers_suffice(seed):
    rng = Random(seed)
    chunks, division = forest(rng), TaskPlanner(rng.choice([1, 4, 16]), rng.choice([1, 66, 500]))
    tasks, tables = divide(division, chunks)
    rows_and_positions = [
        (chunk, chunk.start + index) for chunk in chunks for index in range(len(chunk.tokens))
    ]
    kv_ranges = [[] for _ in rows_and_positions]
    for task in tasks:
        assert 0 < len(task.rows) <= division.tile_rows
        first, last = task.start // PAGE_TOKENS, pages_for(task.stop)
        for row in task.rows:
            chunk, _ = rows_and_positions[row]
            assert task.stop <= chunk.start + len(chunk.tokens)
            assert tables[task.table + first : task.table + last] == chunk.pages[first:last]
            kv_ranges[row].append((task.start, task.stop))
    for (_, position), own in zip(rows_and_positions, kv_ranges, strict=True):
        starts, stops = zip(*sorted(own), strict=True)
        assert starts == (0, *stops[:-1])
        assert stops[-1] > position
    assert len(tasks) <= division.most_tasks(len(rows_and_positions))
    assert sum(map(len, kv_ranges)) <= division.most_results(len(rows_and_positions))


def test_a_long_context_is_split_to_fill_the_device():
    tasks, _ = divide(TaskPlanner(4, 64), [Chunk([0], 32767, list(range(2048)))])
    assert [task.stop - task.start for task in tasks] == [512] * 64


def test_forks_read_their_prefix_once():
    forks = [Chunk([0], 2048, [*range(128), 200 + fork]) for fork in range(16)]
    tasks, _ = divide(TaskPlanner(16, 64), forks)
    assert sum(task.stop - task.start for task in tasks) == 2048 + 16


def test_decoding_comes_first_for_the_low_tile():
    chunks = [Chunk([0] * 32, 0, [0, 1]), Chunk([0], 5, [2]), Chunk([0] * 3, 20, [3, 4])]
    tasks, _ = divide(TaskPlanner(32, 1, low_tile_rows=4), chunks)
    assert [len(task.rows) for task in tasks] == [3, 1, 32]


def test_pages_behind_a_window_are_neither_read_nor_shared():
    """One entry of 0 stays, since it may be the real page 0."""
    chunks = [
        Chunk([0], 2048, [], window_pages=[0] * 120 + own)
        for own in ([*range(1, 10)], [*range(1, 9), 10], [*range(11, 20)])
    ]
    tasks, _ = divide(TaskPlanner(16, 1, CacheKind.WINDOW), chunks)
    ranges = sorted((task.rows, task.start // PAGE_TOKENS, task.stop) for task in tasks)
    assert ranges == [([0], 128, 2049), ([0, 1], 119, 2048), ([1], 128, 2049), ([2], 119, 2049)]
