"""Puts each step's plan and questions where the recorded program reads them."""

from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from forkwright.kernels.cpu.attention import TABLE_PADDING
from forkwright.kernels.cpu.graph import KernelGraph
from forkwright.kernels.cpu.headroom import Headroom
from forkwright.kernels.cpu.memory import Pointer, Records
from forkwright.kernels.cpu.pages import Place
from forkwright.kernels.cpu.requests import RequestEncoder, RequestRecord, read_answer
from forkwright.protocol.errors import EngineError
from forkwright.protocol.step import PAGE_TOKENS, Chunk, LogitsRequest, SamplerOutput, StepPlan


class StepList:
    """Records that change with every step, at an address that does not."""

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
        place = Place(0, 0, Pointer(array("I")), 0)
        self.step_tokens = step_tokens
        self.page_count = page_count
        self.token_count = 0
        self.rows = StepList(place, step_tokens)
        self.logit_rows = StepList(place, step_tokens)
        self.logit_row_numbers = StepList(0, step_tokens)
        self.page_copies = StepList((0, 0), page_count)
        self.asks = StepList(RequestEncoder(1).ask(LogitsRequest()), step_tokens)
        self.adapter_rows: list[dict[StepList, StepList]] = []
        """For each adapter, the numbers of its own among `rows`, and among `logit_rows`."""

    def add_adapter(self) -> None:
        self.adapter_rows.append(
            {rows: StepList(0, self.step_tokens) for rows in (self.rows, self.logit_rows)}
        )

    def write_adapters(self, rows: StepList, adapters: list[int]) -> None:
        own: list[list[int]] = [[] for _ in range(len(self.adapter_rows) + 1)]
        for row, adapter in enumerate(adapters):
            own[adapter].append(row)
        for lists, numbers in zip(self.adapter_rows, own[1:], strict=True):
            lists[rows].write(numbers)


class CpuRunner:
    """A step with logit rows runs in `answer`, where the masks are known: it takes the GIL back only once."""

    def __init__(
        self, program: KernelGraph, inputs: CpuStepInputs, vocabulary_size: int, headroom: Headroom
    ) -> None:
        self.page_count = inputs.page_count
        self._headroom = headroom
        self.shares_prefixes = True
        """Turn this off to measure what shared-prefix attention contributes. No result changes."""
        self._program: KernelGraph | None = program
        self._inputs = inputs
        self._asker = RequestEncoder(vocabulary_size)
        self._waiting: list[int] = []
        """For each logit row of a step that has yet to run, the number of its question."""

    def forward(self, plan: StepPlan) -> None:
        if self._waiting:
            self.sample([LogitsRequest()] * len(self._waiting))
        self._check(plan)
        self._headroom.note_step(max((chunk.pages[-1] for chunk in plan.chunks if chunk.pages), default=0))
        # In the order of their page tables, chunks that share a prefix are neighbours, as attention wants.
        firsts = [0, *accumulate(len(chunk.tokens) for chunk in plan.chunks)]
        requests = {row: number for number, row in enumerate(plan.logit_rows)}
        places: list[Place] = []
        kept: dict[int, int] = {}
        ordered = sorted(zip(plan.chunks, firsts, strict=False), key=lambda pair: pair[0].pages)
        for chunk, first in ordered:
            pages = Pointer(array("I", chunk.pages + [0] * TABLE_PADDING))
            family = chunk.pages[0] if self.shares_prefixes and chunk.pages else first
            for index, token in enumerate(chunk.tokens):
                if first + index in requests:
                    kept[len(places)] = requests[first + index]
                places.append(Place(token, chunk.start + index, pages, family))
        self._inputs.rows.write(places)
        self._inputs.logit_rows.write([places[row] for row in kept])
        self._inputs.logit_row_numbers.write(list(kept))
        self._inputs.page_copies.write([tuple(pair) for pair in plan.page_copies])
        if self._inputs.adapter_rows:
            adapters = [chunk.adapter for chunk, _ in ordered for _ in chunk.tokens]
            self._inputs.write_adapters(self._inputs.rows, adapters)
            self._inputs.write_adapters(self._inputs.logit_rows, [adapters[row] for row in kept])
        self._waiting = list(kept.values())
        if not self._waiting:
            self._run([])

    def sample(self, requests: Sequence[LogitsRequest]) -> list[SamplerOutput]:
        if len(requests) != len(self._waiting):
            raise EngineError(f"The step has {len(self._waiting)} logit rows, but {len(requests)} questions")
        asks = [self._asker.ask(request) for request in requests]
        if asks:
            self._run([asks[number] for number in self._waiting])
        return [read_answer(request, ask) for request, ask in zip(requests, asks, strict=True)]

    def replace_program(self, program: KernelGraph | None) -> None:
        earlier, self._program = self._program, program
        if earlier:
            earlier.close()

    def close(self) -> None:
        self.replace_program(None)
        self._headroom.close()

    def _run(self, asks: list[RequestRecord]) -> None:
        if self._program is None:
            raise EngineError("The runner is closed")
        self._waiting = []
        self._inputs.asks.write(asks)
        self._headroom.is_in_step = True
        self._program.run()
        self._headroom.is_in_step = False

    def _check(self, plan: StepPlan) -> None:
        """Compiled code checks no bounds, so a wrong plan must not reach it."""
        rows = sum(len(chunk.tokens) for chunk in plan.chunks)
        if rows > self._inputs.step_tokens:
            raise EngineError(f"The plan has {rows} rows, but step_tokens is {self._inputs.step_tokens}")
        _check_range("logit row", plan.logit_rows, rows)
        _check_range("page", [page for pair in plan.page_copies for page in pair], self.page_count)
        for chunk in plan.chunks:
            self._check_chunk(chunk)

    def _check_chunk(self, chunk: Chunk) -> None:
        if not 0 <= chunk.adapter <= len(self._inputs.adapter_rows):
            raise EngineError(f"The plan names adapter {chunk.adapter}, which is not loaded")
        _check_range("token", chunk.tokens, self._inputs.token_count)
        _check_range("page", chunk.pages, self.page_count)
        positions = range(chunk.start, chunk.start + len(chunk.tokens))
        _check_range("position", positions, len(chunk.pages) * PAGE_TOKENS)


def _check_range(name: str, numbers: Sequence[int], end: int) -> None:
    if numbers and not 0 <= min(numbers) <= max(numbers) < end:
        raise EngineError(f"The plan has a {name} outside 0 to {end - 1}")
