"""Serializes a step's plan into one padded int32 array, at a fixed device address for CUDA graphs."""

from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from numpy.typing import NDArray

from forkwright.kernels.interface import CacheShape
from forkwright.kernels.triton.tasks import AttentionTask, TaskPlanner
from forkwright.kernels.triton.transfers import staged, within
from forkwright.protocol.errors import EngineError
from forkwright.protocol.step import PAGE_TOKENS, Chunk

TASK_FIELDS = 5

_ALIGNMENT = 4
"""Triton compiles a slower variant for a pointer that is not a multiple of 16 bytes."""

_PROGRAMS_PER_SM = 4

_TABLE_ROOM = 2**22
"""Initial capacity for page tables. Shared pages repeat in them, so the pool's size is no bound."""


class StepArrays(NamedTuple):
    """Named views of the input array, on the host or on the device."""

    tokens: Any
    positions: Any
    slots: Any
    """Each row's slot in the KV pool, or -1 for padding."""
    first_results: Any
    """Row `r` merges the results from `first_results[r]` up to `first_results[r + 1]`."""
    task_count: Any
    tasks: Any
    """For each task: its first index in `task_rows`, its row count, and its table, start and stop."""
    task_rows: Any
    """The rows of all tasks, concatenated."""
    result_indices: Any
    """For each entry of `task_rows`, where its partial result is written."""
    tables: Any
    """The page tables that the tasks read, concatenated."""


class Bucket(NamedTuple):
    """A padded step size, with its attention parameters. Steps in a bucket share a CUDA graph."""

    rows: int
    lanes: int
    """The height of attention's tile. A lane is one head of one row."""
    division: TaskPlanner

    @property
    def lengths(self) -> list[int]:
        """The length of every section except `tables`, which takes the rest of the array."""
        rows, results = self.rows, self.division.most_results(self.rows)
        lengths = [
            rows,
            rows,
            rows,
            rows + 1,
            1,
            TASK_FIELDS * self.division.most_tasks(rows),
            results,
            results,
        ]
        return [length + -length % _ALIGNMENT for length in lengths]

    def carve(self, array: Any) -> StepArrays:
        bounds = [0, *accumulate(self.lengths), len(array)]
        return StepArrays(*(array[start:stop] for start, stop in pairwise(bounds)))


def buckets(
    step_tokens: int, heads: int, cache: CacheShape, dtype: torch.dtype, processors: int
) -> list[Bucket]:
    """The buckets: powers of two up to 8 rows, then four sizes per doubling, at least 8 apart."""
    sizes = [1]
    while sizes[-1] < step_tokens:
        size = sizes[-1]
        sizes.append(min(size + max(min(size, 8), 2 ** size.bit_length() // 8), step_tokens))
    group = heads // cache.kv_heads
    # The tile of queries lives in shared memory.
    max_lanes = 64 if cache.head_size * dtype.itemsize <= 512 else 32
    wanted_tasks = triton.cdiv(_PROGRAMS_PER_SM * processors, cache.kv_heads)

    def bucket(rows: int) -> Bucket:
        lanes = 16 if rows * group <= 16 else max(max_lanes, triton.next_power_of_2(group))
        return Bucket(rows, lanes, TaskPlanner(lanes // group, wanted_tasks))

    return [bucket(rows) for rows in sizes]


class TritonStepInputs:
    def __init__(self, largest: Bucket, page_count: int, token_count: int, device: torch.device) -> None:
        self._page_count = page_count
        self._token_count = token_count
        self.array = torch.zeros(sum(largest.lengths) + _TABLE_ROOM, dtype=torch.int32, device=device)

    def lay_out(self, chunks: list[Chunk], bucket: Bucket) -> NDArray[np.int32]:
        """Build the input array on the host. Padding rows write no slot and belong to no task."""
        chunks = [_checked(chunk) for chunk in chunks if chunk.tokens]
        tasks, tables = bucket.division.divide(chunks)
        numbers = np.zeros(sum(bucket.lengths) + len(tables), np.int32)
        sections = bucket.carve(numbers)
        sections.tables[:] = within(np.array(tables), self._page_count, "page")
        self._write_rows(sections, chunks)
        _write_tasks(sections, tasks)
        return numbers

    def send(self, numbers: NDArray[np.int32]) -> bool:
        """Copy the inputs to the device. Returns whether the array grew, which invalidates every graph."""
        outgrown = len(numbers) > len(self.array)
        if outgrown:
            self.array = self.array.new_zeros(2 * len(numbers))
        self.array[: len(numbers)].copy_(staged(numbers, self.array.device), non_blocking=True)
        return outgrown

    def _write_rows(self, sections: StepArrays, chunks: list[Chunk]) -> None:
        tokens = [token for chunk in chunks for token in chunk.tokens]
        row_pages = [
            (chunk.pages, chunk.start + index) for chunk in chunks for index in range(len(chunk.tokens))
        ]
        count = len(tokens)
        sections.tokens[:count] = within(np.array(tokens), self._token_count, "token")
        sections.positions[:count] = [position for _, position in row_pages]
        sections.slots[:count] = [
            pages[at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS for pages, at in row_pages
        ]
        sections.slots[count:] = -1


def _write_tasks(sections: StepArrays, tasks: list[AttentionTask]) -> None:
    rows = np.array([row for task in tasks for row in task.rows], np.int32)
    fields: list[int] = []
    first = 0
    for task in tasks:
        fields += first, len(task.rows), task.table, task.start, task.stop
        first += len(task.rows)
    sections.task_count[0] = len(tasks)
    sections.tasks[: len(fields)] = fields
    sections.task_rows[: len(rows)] = rows
    sections.result_indices[rows.argsort(kind="stable")] = np.arange(len(rows))
    sections.first_results[1:] = np.bincount(rows, minlength=len(sections.first_results) - 1).cumsum()


def _checked(chunk: Chunk) -> Chunk:
    if not 0 <= chunk.start <= len(chunk.pages) * PAGE_TOKENS - len(chunk.tokens):
        raise EngineError("The step has a position outside its chunk's pages")
    return chunk
