"""Serializes a step's plan into one padded int32 array, at a fixed device address for CUDA graphs."""

from itertools import accumulate, islice, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from forkwright.kernels.triton.buckets import Bucket
from forkwright.kernels.triton.tasks import AttentionTask
from forkwright.kernels.triton.transfers import staged, within
from forkwright.protocol.errors import EngineError
from forkwright.protocol.step import NO_STATE, PAGE_TOKENS, CacheKind, Chunk, Pools

TASK_FIELDS = 5

_ALIGNMENT = 4
"""Triton compiles a slower variant for a pointer that is not a multiple of 16 bytes."""

_TABLE_ROOM = 2**22
"""Initial capacity for page tables. Shared pages repeat in them, so the pool's size is no bound."""


class ChunkArrays(NamedTuple):
    """What the recurrent kernels know of a step. A negative page is none."""

    chunk_count: Any
    first_rows: Any
    """Chunk `c` has the rows from `first_rows[c]` up to `first_rows[c + 1]`."""
    states: Any
    """For each chunk, the page that holds its first state."""
    saves: Any
    """For each row, the page that gets the state after it."""


class AttentionArrays(NamedTuple):
    """What one cache group's attention knows of a step."""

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
    positions: Any
    last_visible: Any
    tables: Any
    """The page tables that the tasks of both groups read, concatenated."""


class StepArrays(NamedTuple):
    """Named views of the input array, on the host or on the device."""

    tokens: Any
    positions: Any
    last_visible: Any
    rope_positions: Any
    """Three for each row."""
    chunks: ChunkArrays
    attention: dict[CacheKind, AttentionArrays]

    @classmethod
    def of(cls, array: Any, bucket: Bucket) -> "StepArrays":
        bounds = [0, *accumulate(_section_lengths(bucket))]
        sections, tables = (array[start:stop] for start, stop in pairwise(bounds)), array[bounds[-1] :]
        tokens, positions, last_visible, rope_positions = islice(sections, 4)
        chunks = ChunkArrays._make(islice(sections, 4))
        attention = {
            kind: AttentionArrays._make([*islice(sections, 6), positions, last_visible, tables])
            for kind in bucket.tilings
        }
        return cls(tokens, positions, last_visible, rope_positions, chunks, attention)


def _section_lengths(bucket: Bucket) -> list[int]:
    """The length of every section except `tables`, which takes the rest of the array."""
    rows = bucket.rows
    lengths = [rows, rows, rows, 3 * rows, 1, rows + 1, rows, rows]
    for _, division in bucket.tilings.values():
        results = division.most_results(rows)
        lengths += rows, rows + 1, 1, TASK_FIELDS * division.most_tasks(rows), results, results
    return [length + -length % _ALIGNMENT for length in lengths]


class TritonStepInputs:
    """Refuses any index that would take a kernel out of bounds. `page_counts` is None for an unused pool."""

    def __init__(
        self, largest: Bucket, page_counts: Pools[int | None], token_count: int, device: torch.device
    ) -> None:
        self._page_counts = page_counts
        self._token_count = token_count
        length = sum(_section_lengths(largest)) + _TABLE_ROOM
        self.array = torch.zeros(length, dtype=torch.int32, device=device)

    def lay_out(self, chunks: list[Chunk], bucket: Bucket) -> NDArray[np.int32]:
        """Build the input array on the host. Padding rows write no slot, and belong to no task or chunk."""
        chunks = [chunk for chunk in chunks if chunk.tokens]
        numbers = np.zeros(sum(_section_lengths(bucket)), np.int32)
        step = StepArrays.of(numbers, bucket)
        tables = np.empty(0, np.int64)
        for kind in {CacheKind.FULL, *bucket.tilings}:
            _check_positions(chunks, kind)
        self._write_rows(step, chunks)
        if self._page_counts.recurrent is not None:
            _write_chunks(step.chunks, chunks, self._page_counts.recurrent)
        for kind, (_, division) in bucket.tilings.items():
            tasks, pages = division.divide(chunks)
            checked = within(np.array(pages, np.int64), self._page_counts[kind] or 0, "page")
            _write_slots(step.attention[kind].slots, chunks, kind)
            _write_tasks(step.attention[kind], tasks, first_table=len(tables))
            tables = np.append(tables, checked)
        return np.concatenate([numbers, tables], dtype=np.int32)

    def send(self, numbers: NDArray[np.int32]) -> bool:
        """Copy the inputs to the device. Returns whether the array grew, which invalidates every graph."""
        outgrown = len(numbers) > len(self.array)
        if outgrown:
            self.array = self.array.new_zeros(2 * len(numbers))
        self.array[: len(numbers)].copy_(staged(numbers, self.array.device), non_blocking=True)
        return outgrown

    def _write_rows(self, step: StepArrays, chunks: list[Chunk]) -> None:
        tokens = [token for chunk in chunks for token in chunk.tokens]
        step.tokens[: len(tokens)] = within(np.array(tokens), self._token_count, "token")
        step.positions[: len(tokens)] = [at for chunk in chunks for at in range(chunk.start, chunk.stop)]
        step.last_visible[:] = step.positions
        rope_rows = step.rope_positions[: 3 * len(tokens)].reshape(-1, 3)
        rope_rows[:] = step.positions[: len(tokens), None]
        for chunk, end in zip(chunks, accumulate(len(chunk.tokens) for chunk in chunks), strict=True):
            if chunk.images or chunk.rope_positions:
                step.last_visible[end - len(chunk.tokens) : end] = chunk.last_visible()
                rope_rows[end - len(chunk.tokens) : end] = chunk.rope_rows()


def _check_positions(chunks: list[Chunk], kind: CacheKind) -> None:
    if any(chunk.start < 0 or chunk.stop > len(chunk.pages_of(kind)) * PAGE_TOKENS for chunk in chunks):
        raise EngineError(f"The step has a position outside its chunk's {kind.name.lower()} pages")


def _write_chunks(arrays: ChunkArrays, chunks: list[Chunk], page_count: int) -> None:
    first_rows = [0, *accumulate(len(chunk.tokens) for chunk in chunks)]
    states = [chunk.state for chunk in chunks]
    saves: dict[int, int] = {}
    for chunk, first_row in zip(chunks, first_rows, strict=False):
        for position, page in chunk.saves:
            if not chunk.start < position <= chunk.stop:
                raise EngineError(f"The step saves a state at position {position}, outside its chunk")
            saves[first_row + position - chunk.start - 1] = page
    within(np.array([*(page for page in states if page != NO_STATE), *saves.values()]), page_count, "state")
    arrays.chunk_count[0] = len(chunks)
    arrays.first_rows[: len(first_rows)] = first_rows
    arrays.states[: len(states)] = states
    arrays.saves[:] = NO_STATE
    arrays.saves[list(saves)] = list(saves.values())


def _write_slots(slots: NDArray[np.int32], chunks: list[Chunk], kind: CacheKind) -> None:
    tables = [(chunk.pages_of(kind), range(chunk.start, chunk.stop)) for chunk in chunks]
    used = [pages[at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS for pages, own in tables for at in own]
    slots[: len(used)] = used
    slots[len(used) :] = -1


def _write_tasks(arrays: AttentionArrays, tasks: list[AttentionTask], first_table: int) -> None:
    rows = np.array([row for task in tasks for row in task.rows], np.int32)
    fields: list[int] = []
    first = 0
    for task in tasks:
        fields += first, len(task.rows), first_table + task.table, task.start, task.stop
        first += len(task.rows)
    arrays.task_count[0] = len(tasks)
    arrays.tasks[: len(fields)] = fields
    arrays.task_rows[: len(rows)] = rows
    arrays.result_indices[rows.argsort(kind="stable")] = np.arange(len(rows))
    arrays.first_results[1:] = np.bincount(rows, minlength=len(arrays.first_results) - 1).cumsum()
