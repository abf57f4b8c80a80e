"""Checks each step's plan, and writes it where the kernel graph reads it."""

import sys
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from forkwright.kernels.chunk_tables import ChunkTables, Integers, by_page_table, tokens_of, within
from forkwright.kernels.cpu.attention import TABLE_PADDING
from forkwright.kernels.cpu.memory import Pointer, Records
from forkwright.kernels.cpu.pages import RowInfo
from forkwright.kernels.cpu.requests import example_record
from forkwright.kernels.cpu.rowwise import RowFeatures
from forkwright.kernels.cpu.states import RowSpan
from forkwright.protocol.errors import EngineError
from forkwright.protocol.step import NO_STATE, CacheKind, Chunk, ImageRows, Pools, StepPlan

_NO_FEATURES = RowFeatures(0, Pointer(np.zeros(1, np.float32)))


class StepList:
    """Records that are rewritten in each step. Their address is fixed, so recorded calls can hold it."""

    def __init__(self, example: Any, capacity: int) -> None:
        self.capacity = capacity
        self._records = Records(example, max(capacity, 1))
        self._count = array("q", [0])
        self.items = Pointer(self._records)
        self.count = Pointer(self._count)

    @property
    def length(self) -> int:
        return self._count[0]

    def write(self, records: list[Any]) -> None:
        self._records.write(records)
        self._count[0] = len(records)

    def write_words(self, words: Integers, owners: object = None) -> None:
        """As `Records.write_words`, with a record in each row."""
        self._records.write_words(words, owners)
        self._count[0] = len(words)

    def write_packed(self, records: list[bytes]) -> None:
        self._records.write_words(np.frombuffer(b"".join(records), np.int64), None)
        self._count[0] = len(records)


class StateInputs:
    """The recurrent states that a step's chunks read and write. `LayerStates` describes the lists."""

    def __init__(self, step_tokens: int) -> None:
        self.are_needed = False
        self.spans = StepList(RowSpan(0, 0, 0), step_tokens)
        self.saves = StepList(0, step_tokens)

    def write(self, chunks: list[Chunk]) -> None:
        spans: list[RowSpan] = []
        saves: list[int] = []
        for chunk in chunks:
            spans.append(RowSpan(len(saves), len(saves) + len(chunk.tokens), chunk.state))
            pages = dict(chunk.saves)
            saves += [pages.get(position + 1, NO_STATE) for position in range(chunk.start, chunk.stop)]
        self.spans.write(spans)
        self.saves.write(saves)


class ImageInputs:
    """What a model that reads images needs of a step, besides."""

    def __init__(self, step_tokens: int) -> None:
        self.row_floats = 0
        """The size of a row's features, or 0 for a model that reads no images."""
        self.features = StepList(_NO_FEATURES, step_tokens)
        self.rope_positions = StepList((0, 0, 0), step_tokens)

    def write(self, chunks: list[Chunk]) -> None:
        self.rope_positions.write([row for chunk in chunks for row in chunk.rope_rows()])
        features: list[RowFeatures] = []
        for chunk in chunks:
            own = {at: row for image in chunk.images for at, row in self._rows(chunk, image)}
            features += [own.get(position, _NO_FEATURES) for position in range(chunk.start, chunk.stop)]
        self.features.write(features)

    def _rows(self, chunk: Chunk, image: ImageRows) -> Iterator[tuple[int, RowFeatures]]:
        rows = np.frombuffer(image.features, np.float32).reshape(len(image.positions), -1)
        if rows.shape[1] != self.row_floats or image.positions[-1] >= chunk.stop:
            raise EngineError("The plan has an image that does not fit the model or its chunk")
        return zip(image.positions, (RowFeatures(1, Pointer(row)) for row in rows), strict=True)


class CpuStepInputs:
    def __init__(self, step_tokens: int) -> None:
        table = Pointer(np.zeros(1, np.uint32))
        place = RowInfo(0, 0, table, table, 0, 0)
        self.step_tokens = step_tokens
        self.token_count = sys.maxsize
        """The size of the smallest embedding table."""
        self.rows = StepList(place, step_tokens)
        self.logit_rows = StepList(place, step_tokens)
        self.logit_row_numbers = StepList(0, step_tokens)
        self.places: Integers = np.empty(0, np.int64)
        """Where each of the plan's rows is in `rows`."""
        self.states = StateInputs(step_tokens)
        self.images = ImageInputs(step_tokens)
        self.requests = StepList(example_record(), step_tokens)
        self.adapter_rows: list[dict[StepList, StepList]] = []
        """For each adapter, the indices of the rows that use it, within `rows` and within `logit_rows`."""
        self.set_pools(Pools(0, 0, 0), Pools(0, 0, 0))

    def set_pools(self, page_counts: Pools[int], page_bytes: Pools[int]) -> None:
        self._page_counts = page_counts
        self._has_window = page_bytes.window > 0
        self.page_copies = [StepList((0, 0), count) for count in page_counts[:2]]
        """Indexed by `CacheKind`."""

    def add_adapter(self) -> None:
        self.adapter_rows.append(
            {rows: StepList(0, self.step_tokens) for rows in (self.rows, self.logit_rows)}
        )

    def write(self, plan: StepPlan, shares_prefixes: bool) -> list[int]:
        """Returns the index in `plan.logit_rows` of each logit row, since the rows are reordered."""
        self._check(plan)
        # Sorting by page table makes chunks with a shared prefix adjacent, which attention relies on.
        order = list(plan.order) or by_page_table(plan.chunks)
        chunks = [plan.chunks[index] for index in order]
        full = ChunkTables(chunks, CacheKind.FULL, self._page_counts.full, TABLE_PADDING)
        window = (
            ChunkTables(chunks, CacheKind.WINDOW, self._page_counts.window, TABLE_PADDING)
            if self._has_window
            else full
        )
        rows = self._row_infos(chunks, full, window, shares_prefixes)
        self.places = np.array(order, np.int64)[full.chunk_of_row].argsort(kind="stable")
        logit_places = self.places[within(np.array(plan.logit_rows, np.int64), len(rows), "logit row")]
        requests = logit_places.argsort()
        logit_rows = logit_places[requests]
        self.rows.write_words(rows, (full, window))
        self.logit_rows.write_words(rows[logit_rows])
        self.logit_row_numbers.write_words(logit_rows)
        for copies, pairs in zip(self.page_copies, (plan.page_copies, plan.window_copies), strict=True):
            copies.write([tuple(pair) for pair in pairs])
        if self.states.are_needed:
            self.states.write([chunk for chunk in chunks if chunk.tokens])
        if self.images.row_floats:
            self.images.write(chunks)
        if self.adapter_rows:
            adapters = np.array([chunk.adapter for chunk in chunks], np.int64)[full.chunk_of_row]
            for adapter, lists in enumerate(self.adapter_rows, 1):
                lists[self.rows].write_words(np.flatnonzero(adapters == adapter))
                lists[self.logit_rows].write_words(np.flatnonzero(adapters[logit_rows] == adapter))
        return list(requests.tolist())

    def _row_infos(
        self, chunks: list[Chunk], full: ChunkTables, window: ChunkTables, shares_prefixes: bool
    ) -> Integers:
        """Each row is the words of a `RowInfo`."""
        tokens, chunk = within(tokens_of(chunks), self.token_count, "token"), full.chunk_of_row
        tables = [
            each.pages.ctypes.data + each.pages.itemsize * each.first_pages[chunk] for each in (full, window)
        ]
        families = full.pages[full.first_pages[chunk]] if shares_prefixes else chunk
        last_visible = (
            [at for each in chunks for at in each.last_visible()] if full.has_images.any() else full.positions
        )
        return np.stack([tokens, full.positions, *tables, families, last_visible], axis=1)

    def _check(self, plan: StepPlan) -> None:
        """Compiled code checks no bounds, so a wrong plan must not reach it."""
        rows = sum([len(chunk.tokens) for chunk in plan.chunks])
        if rows > self.step_tokens:
            raise EngineError(f"The plan has {rows} rows, but step_tokens is {self.step_tokens}")
        _check_copies("page", plan.page_copies, self._page_counts.full)
        _check_copies("window page", plan.window_copies, self._page_counts.window)
        for adapter in {chunk.adapter for chunk in plan.chunks} - set(range(len(self.adapter_rows) + 1)):
            raise EngineError(f"The plan names adapter {adapter}, which is not loaded")
        if self.states.are_needed:
            read = [chunk.state for chunk in plan.chunks if chunk.state != NO_STATE]
            saved = [page for chunk in plan.chunks for _, page in chunk.saves]
            within(np.array(read + saved), self._page_counts.recurrent, "state page")


def _check_copies(name: str, copies: Sequence[tuple[int, int]], page_count: int) -> None:
    if len(copies) > page_count:
        raise EngineError(f"The plan has {len(copies)} {name} copies, but the pool has {page_count} pages")
    if copies:
        within(np.array(copies), page_count, name)
