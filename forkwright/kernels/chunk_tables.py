"""A step's chunks as flat arrays, so that a runner spends no Python on each row or page."""

from array import array
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forkwright.protocol.errors import EngineError
from forkwright.protocol.step import PAGE_TOKENS, CacheKind, Chunk

Integers = NDArray[np.int64]


class ChunkTables:
    """The rows, and one cache group's page tables. It checks their bounds, since kernels do not."""

    def __init__(
        self, chunks: Sequence[Chunk], kind: CacheKind, page_count: int | None, padding: int = 0
    ) -> None:
        """Each table is followed by `padding` zeros. `page_count` is None if no layer uses the pages."""
        tables = [_table_bytes(chunk.pages_of(kind)) for chunk in chunks]
        self._bytes = bytes(4 * padding).join([*tables, b""])
        self.pages = np.frombuffer(self._bytes, np.int32)
        page_counts = np.fromiter(map(len, tables), np.int64) // 4
        self.first_pages = (page_counts + padding).cumsum() - page_counts - padding
        """Where each chunk's table starts in `pages`."""
        self.starts = np.array([chunk.start for chunk in chunks], np.int64)
        self.lengths = np.array([len(chunk.tokens) for chunk in chunks], np.int64)
        self.has_images = np.array([bool(chunk.images) for chunk in chunks], np.bool_)
        self.first_rows = self.lengths.cumsum() - self.lengths
        self.chunk_of_row, offsets = expanded(self.lengths)
        self.positions = self.starts[self.chunk_of_row] + offsets
        name = "window page" if kind == CacheKind.WINDOW else "page"
        if page_count is not None:
            within(self.pages, page_count, name)
        if ((self.starts < 0) | (self.starts + self.lengths > page_counts * PAGE_TOKENS)).any():
            raise EngineError(f"The step has a position outside its chunk's {name}s")

    def slots(self) -> Integers:
        """For each row, `page * PAGE_TOKENS + offset`."""
        index, offsets = np.divmod(self.positions, PAGE_TOKENS)
        slots: Integers = self.pages[self.first_pages[self.chunk_of_row] + index] * PAGE_TOKENS + offsets
        return slots

    def prefixes(self) -> list[bytes]:
        """For each chunk, the numbers of the pages that end before its first token."""
        starts, stops = 4 * self.first_pages, 4 * (self.first_pages + self.starts // PAGE_TOKENS)
        return [self._bytes[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]

    def first_real_pages(self) -> Integers:
        """Pages behind a window are given as 0. The last of these may be the real page 0, so it counts."""
        nonzero = np.append(np.flatnonzero(self.pages), len(self.pages))
        zeros = nonzero[np.searchsorted(nonzero, self.first_pages)] - self.first_pages
        first: Integers = np.maximum(np.minimum(zeros, self.starts // PAGE_TOKENS) - 1, 0)
        return first


def tokens_of(chunks: Sequence[Chunk]) -> Integers:
    return np.fromiter(chain.from_iterable([chunk.tokens for chunk in chunks]), np.int64)


def by_page_table(chunks: Sequence[Chunk]) -> list[int]:
    """The chunks' indices, in an order in which those with a common prefix are adjacent."""
    return sorted(range(len(chunks)), key=[_table_bytes(chunk.pages) for chunk in chunks].__getitem__)


def _table_bytes(pages: Sequence[int]) -> bytes:
    return (pages if isinstance(pages, array) else array("i", pages)).tobytes()


def expanded(counts: Integers) -> tuple[Integers, Integers]:
    """For groups of these sizes: each member's group, and its index within it."""
    groups = np.arange(len(counts)).repeat(counts)
    return groups, np.arange(len(groups)) - (counts.cumsum() - counts)[groups]


def within(numbers: NDArray[Any], end: int, name: str) -> NDArray[Any]:
    if numbers.size and (numbers.min() < 0 or numbers.max() >= end):
        raise EngineError(f"The step has a {name} outside 0 to {end - 1}")
    return numbers
