"""Validates each step's plan and logits requests, and writes them where the kernel graph reads them."""

from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from forkwright.kernels.cpu.attention import TABLE_PADDING
from forkwright.kernels.cpu.graph import KernelGraph
from forkwright.kernels.cpu.headroom import Headroom
from forkwright.kernels.cpu.memory import Pointer, Records
from forkwright.kernels.cpu.pages import RowInfo
from forkwright.kernels.cpu.requests import RequestEncoder, RequestRecord, decode_output
from forkwright.protocol.errors import EngineError
from forkwright.protocol.step import PAGE_TOKENS, Chunk, LogitsRequest, SamplerOutput, StepPlan


class StepList:
    """Records that are rewritten in each step. Their address is fixed, so recorded calls can hold it."""

    def __init__(self, example: Any, capacity: int) -> None:
        self._records = Records(example, capacity)
        self._count = array("q", [0])
        self.items = Pointer(self._records)
        self.count = Pointer(self._count)

    @property
    def length(self) -> int:
        return self._count[0]

    def write(self, records: list[Any]) -> None:
        self._records.write(records)
        self._count[0] = len(records)


class CpuStepInputs:
    def __init__(self, step_tokens: int, page_count: int) -> None:
        place = RowInfo(0, 0, Pointer(array("I")), 0)
        self.step_tokens = step_tokens
        self.page_count = page_count
        self.token_count = 0
        self.rows = StepList(place, step_tokens)
        self.logit_rows = StepList(place, step_tokens)
        self.logit_row_numbers = StepList(0, step_tokens)
        self.page_copies = StepList((0, 0), page_count)
        self.requests = StepList(RequestEncoder(1).encode(LogitsRequest()), step_tokens)
        self.adapter_rows: list[dict[StepList, StepList]] = []
        """For each adapter, the indices of the rows that use it, within `rows` and within `logit_rows`."""

    def add_adapter(self) -> None:
        self.adapter_rows.append(
            {rows: StepList(0, self.step_tokens) for rows in (self.rows, self.logit_rows)}
        )

    def write_adapters(self, rows: StepList, adapters: list[int]) -> None:
        rows_by_adapter: list[list[int]] = [[] for _ in range(len(self.adapter_rows) + 1)]
        for row, adapter in enumerate(adapters):
            rows_by_adapter[adapter].append(row)
        for adapter_rows, numbers in zip(self.adapter_rows, rows_by_adapter[1:], strict=True):
            adapter_rows[rows].write(numbers)


class CpuRunner:
    """Defers a step with logit rows to `sample`, where its masks are known, so it releases the GIL once."""

    def __init__(
        self, graph: KernelGraph, inputs: CpuStepInputs, vocabulary_size: int, headroom: Headroom
    ) -> None:
        self._headroom = headroom
        self.shares_prefixes = True
        """Turn this off to measure what shared-prefix attention contributes. No result changes."""
        self._graph: KernelGraph | None = graph
        self._inputs = inputs
        self._encoder = RequestEncoder(vocabulary_size)
        self._pending: list[int] = []
        """For each logit row of a deferred step, the index of its `LogitsRequest`."""

    def forward(self, plan: StepPlan) -> None:
        if self._pending:
            self.sample([LogitsRequest()] * len(self._pending))
        self._check(plan)
        self._headroom.note_step(max((chunk.pages[-1] for chunk in plan.chunks if chunk.pages), default=0))
        # Sorting by page table makes chunks with a shared prefix adjacent, which attention relies on.
        first_rows = [0, *accumulate(len(chunk.tokens) for chunk in plan.chunks)]
        request_of_row = {row: number for number, row in enumerate(plan.logit_rows)}
        row_infos: list[RowInfo] = []
        request_of_logit_row: dict[int, int] = {}
        ordered = sorted(zip(plan.chunks, first_rows, strict=False), key=lambda pair: pair[0].pages)
        for chunk, first_row in ordered:
            pages = Pointer(array("I", chunk.pages + [0] * TABLE_PADDING))
            prefix_group = chunk.pages[0] if self.shares_prefixes and chunk.pages else first_row
            for index, token in enumerate(chunk.tokens):
                if first_row + index in request_of_row:
                    request_of_logit_row[len(row_infos)] = request_of_row[first_row + index]
                row_infos.append(RowInfo(token, chunk.start + index, pages, prefix_group))
        self._inputs.rows.write(row_infos)
        self._inputs.logit_rows.write([row_infos[row] for row in request_of_logit_row])
        self._inputs.logit_row_numbers.write(list(request_of_logit_row))
        self._inputs.page_copies.write([tuple(pair) for pair in plan.page_copies])
        if self._inputs.adapter_rows:
            adapters = [chunk.adapter for chunk, _ in ordered for _ in chunk.tokens]
            self._inputs.write_adapters(self._inputs.rows, adapters)
            self._inputs.write_adapters(
                self._inputs.logit_rows, [adapters[row] for row in request_of_logit_row]
            )
        self._pending = list(request_of_logit_row.values())
        if not self._pending:
            self._run([])

    def sample(self, requests: Sequence[LogitsRequest]) -> list[SamplerOutput]:
        if len(requests) != len(self._pending):
            raise EngineError(f"The step has {len(self._pending)} logit rows, but {len(requests)} requests")
        records = [self._encoder.encode(request) for request in requests]
        if records:
            self._run([records[number] for number in self._pending])
        return [decode_output(request, record) for request, record in zip(requests, records, strict=True)]

    def replace_graph(self, graph: KernelGraph | None) -> None:
        previous, self._graph = self._graph, graph
        if previous:
            previous.close()

    def close(self) -> None:
        self.replace_graph(None)
        self._headroom.close()

    def _run(self, records: list[RequestRecord]) -> None:
        if self._graph is None:
            raise EngineError("The runner is closed")
        self._pending = []
        self._inputs.requests.write(records)
        self._headroom.is_in_step = True
        self._graph.run()
        self._headroom.is_in_step = False

    def _check(self, plan: StepPlan) -> None:
        """Compiled code checks no bounds, so a wrong plan must not reach it."""
        rows = sum(len(chunk.tokens) for chunk in plan.chunks)
        if rows > self._inputs.step_tokens:
            raise EngineError(f"The plan has {rows} rows, but step_tokens is {self._inputs.step_tokens}")
        _check_range("logit row", plan.logit_rows, rows)
        _check_range("page", [page for pair in plan.page_copies for page in pair], self._inputs.page_count)
        for chunk in plan.chunks:
            self._check_chunk(chunk)

    def _check_chunk(self, chunk: Chunk) -> None:
        if not 0 <= chunk.adapter <= len(self._inputs.adapter_rows):
            raise EngineError(f"The plan names adapter {chunk.adapter}, which is not loaded")
        _check_range("token", chunk.tokens, self._inputs.token_count)
        _check_range("page", chunk.pages, self._inputs.page_count)
        positions = range(chunk.start, chunk.start + len(chunk.tokens))
        _check_range("position", positions, len(chunk.pages) * PAGE_TOKENS)


def _check_range(name: str, numbers: Sequence[int], end: int) -> None:
    if numbers and not 0 <= min(numbers) <= max(numbers) < end:
        raise EngineError(f"The plan has a {name} outside 0 to {end - 1}")
