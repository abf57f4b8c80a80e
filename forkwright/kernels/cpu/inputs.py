"""Checks each step's plan, and writes it where the kernel graph reads it."""

import sys
from array import array
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from forkwright.kernels.cpu.attention import TABLE_PADDING
from forkwright.kernels.cpu.memory import Pointer, Records
from forkwright.kernels.cpu.pages import RowInfo
from forkwright.kernels.cpu.requests import RequestEncoder
from forkwright.kernels.cpu.rowwise import RowFeatures
from forkwright.kernels.cpu.states import RowSpan
from forkwright.protocol.errors import EngineError
from forkwright.protocol.step import NO_STATE, PAGE_TOKENS, Chunk, ImageRows, LogitsRequest, Pools, StepPlan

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
        place = RowInfo(0, 0, _page_table([]), _page_table([]), 0, 0)
        self.step_tokens = step_tokens
        self.token_count = sys.maxsize
        """The size of the smallest embedding table."""
        self.rows = StepList(place, step_tokens)
        self.logit_rows = StepList(place, step_tokens)
        self.logit_row_numbers = StepList(0, step_tokens)
        self.states = StateInputs(step_tokens)
        self.images = ImageInputs(step_tokens)
        self.requests = StepList(RequestEncoder(1).encode(LogitsRequest()), step_tokens)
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
        first_rows = [0, *accumulate(len(chunk.tokens) for chunk in plan.chunks)]
        request_of_row = {row: number for number, row in enumerate(plan.logit_rows)}
        row_infos: list[RowInfo] = []
        request_of_logit_row: dict[int, int] = {}
        ordered = sorted(zip(plan.chunks, first_rows, strict=False), key=lambda pair: pair[0].pages)
        for chunk, first_row in ordered:
            pages = _page_table(chunk.pages)
            window_pages = _page_table(chunk.window_pages) if self._has_window else pages
            prefix_group = chunk.pages[0] if shares_prefixes and chunk.pages else first_row
            last_visible = chunk.last_visible() if chunk.images else range(chunk.start, chunk.stop)
            for index, token in enumerate(chunk.tokens):
                if first_row + index in request_of_row:
                    request_of_logit_row[len(row_infos)] = request_of_row[first_row + index]
                row_infos.append(
                    RowInfo(
                        token, chunk.start + index, pages, window_pages, prefix_group, last_visible[index]
                    )
                )
        self.rows.write(row_infos)
        self.logit_rows.write([row_infos[row] for row in request_of_logit_row])
        self.logit_row_numbers.write(list(request_of_logit_row))
        for copies, pairs in zip(self.page_copies, (plan.page_copies, plan.window_copies), strict=True):
            copies.write([tuple(pair) for pair in pairs])
        if self.states.are_needed:
            self.states.write([chunk for chunk, _ in ordered if chunk.tokens])
        if self.images.row_floats:
            self.images.write([chunk for chunk, _ in ordered])
        if self.adapter_rows:
            adapters = [chunk.adapter for chunk, _ in ordered for _ in chunk.tokens]
            self._write_adapters(self.rows, adapters)
            self._write_adapters(self.logit_rows, [adapters[row] for row in request_of_logit_row])
        return list(request_of_logit_row.values())

    def _write_adapters(self, rows: StepList, adapters: list[int]) -> None:
        rows_by_adapter: list[list[int]] = [[] for _ in range(len(self.adapter_rows) + 1)]
        for row, adapter in enumerate(adapters):
            rows_by_adapter[adapter].append(row)
        for adapter_rows, numbers in zip(self.adapter_rows, rows_by_adapter[1:], strict=True):
            adapter_rows[rows].write(numbers)

    def _check(self, plan: StepPlan) -> None:
        """Compiled code checks no bounds, so a wrong plan must not reach it."""
        rows = sum(len(chunk.tokens) for chunk in plan.chunks)
        if rows > self.step_tokens:
            raise EngineError(f"The plan has {rows} rows, but step_tokens is {self.step_tokens}")
        _check_range("logit row", plan.logit_rows, rows)
        _check_copies("page", plan.page_copies, self._page_counts.full)
        _check_copies("window page", plan.window_copies, self._page_counts.window)
        for chunk in plan.chunks:
            self._check_chunk(chunk)

    def _check_chunk(self, chunk: Chunk) -> None:
        if not 0 <= chunk.adapter <= len(self.adapter_rows):
            raise EngineError(f"The plan names adapter {chunk.adapter}, which is not loaded")
        _check_range("token", chunk.tokens, self.token_count)
        _check_table("page", chunk, chunk.pages, self._page_counts.full)
        if self._has_window:
            _check_table("window page", chunk, chunk.window_pages, self._page_counts.window)
        if self.states.are_needed:
            read = [] if chunk.state == NO_STATE else [chunk.state]
            _check_range("state page", read + [page for _, page in chunk.saves], self._page_counts.recurrent)


def _page_table(pages: list[int]) -> Pointer:
    return Pointer(array("I", pages + [0] * TABLE_PADDING))


def _check_table(name: str, chunk: Chunk, pages: list[int], page_count: int) -> None:
    _check_range(name, pages, page_count)
    _check_range("position", range(chunk.start, chunk.stop), len(pages) * PAGE_TOKENS)


def _check_copies(name: str, copies: Sequence[tuple[int, int]], page_count: int) -> None:
    if len(copies) > page_count:
        raise EngineError(f"The plan has {len(copies)} {name} copies, but the pool has {page_count} pages")
    _check_range(name, [page for pair in copies for page in pair], page_count)


def _check_range(name: str, numbers: Sequence[int], end: int) -> None:
    if numbers and not 0 <= min(numbers) <= max(numbers) < end:
        raise EngineError(f"The plan has a {name} outside 0 to {end - 1}")
