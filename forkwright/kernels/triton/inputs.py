"""Serializes a step's plan into one padded int32 array, at a fixed device address for CUDA graphs."""

from itertools import accumulate, islice, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from forkwright.kernels.chunk_tables import ChunkTables, tokens_of, within
from forkwright.kernels.triton.buckets import Bucket
from forkwright.kernels.triton.tasks import AttentionTasks
from forkwright.kernels.triton.transfers import staged
from forkwright.protocol.errors import EngineError
from forkwright.protocol.step import NO_STATE, CacheKind, Chunk, Pools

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
    task_bounds: Any
    """The tasks of tile `i` are those from `task_bounds[i]` up to `task_bounds[i + 1]`."""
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
        lengths += rows, rows + 1, 3, TASK_FIELDS * division.most_tasks(rows), results, results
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

    def lay_out(self, chunks: list[Chunk], bucket: Bucket, fed_count: int = 0) -> NDArray[np.int32]:
        """Build the input array on the host. Padding rows write no slot, and belong to no task or chunk.

        The previous step has `fed_count` outputs, which tokens may stand for.
        """
        chunks = [chunk for chunk in chunks if chunk.tokens]
        parts = [np.zeros(sum(_section_lengths(bucket)), np.int32)]
        step = StepArrays.of(parts[0], bucket)
        tables = {
            kind: ChunkTables(chunks, kind, self._page_counts[kind])
            for kind in {CacheKind.FULL, *bucket.tilings}
        }
        self._write_rows(step, chunks, tables[CacheKind.FULL], fed_count)
        if self._page_counts.recurrent is not None:
            _write_chunks(step.chunks, chunks, self._page_counts.recurrent)
        for kind, (_, division) in bucket.tilings.items():
            arrays, slots = step.attention[kind], tables[kind].slots()
            arrays.slots[: len(slots)], arrays.slots[len(slots) :] = slots, -1
            first_table = sum(map(len, parts[1:]))
            _write_tasks(arrays, division.divide(tables[kind]), first_table, division.low_tile_rows)
            parts.append(tables[kind].pages)
        return np.concatenate(parts)

    def send(self, numbers: NDArray[np.int32]) -> bool:
        """Copy the inputs to the device. Returns whether the array grew, which invalidates every graph."""
        outgrown = len(numbers) > len(self.array)
        if outgrown:
            self.array = self.array.new_zeros(2 * len(numbers))
        self.array[: len(numbers)].copy_(staged(numbers, self.array.device), non_blocking=True)
        return outgrown

    def _write_rows(self, step: StepArrays, chunks: list[Chunk], tables: ChunkTables, fed_count: int) -> None:
        tokens = tokens_of(chunks)
        within(tokens[(tokens >= 0) | (~tokens >= fed_count)], self._token_count, "token")
        step.tokens[: len(tokens)] = tokens
        step.positions[: len(tokens)] = tables.positions
        step.last_visible[:] = step.positions
        rope_rows = step.rope_positions[: 3 * len(tokens)].reshape(-1, 3)
        rope_rows[:] = tables.positions[:, None]
        for chunk, first in zip(chunks, tables.first_rows.tolist(), strict=True):
            if chunk.images or chunk.rope_positions:
                step.last_visible[first : first + len(chunk.tokens)] = chunk.last_visible()
                rope_rows[first : first + len(chunk.tokens)] = chunk.rope_rows()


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


def _write_tasks(
    arrays: AttentionArrays, tasks: AttentionTasks, first_table: int, low_tile_rows: int
) -> None:
    rows, counts = tasks.rows, tasks.row_counts
    fields = np.stack(
        [counts.cumsum() - counts, counts, first_table + tasks.tables, tasks.starts, tasks.stops], 1
    )
    arrays.task_bounds[1:3] = np.count_nonzero(counts <= low_tile_rows), len(counts)
    arrays.tasks[: fields.size] = fields.ravel()
    arrays.task_rows[: len(rows)] = rows
    arrays.result_indices[rows.argsort(kind="stable")] = np.arange(len(rows))
    arrays.first_results[1:] = np.bincount(rows, minlength=len(arrays.first_results) - 1).cumsum()
