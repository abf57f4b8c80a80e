"""The CPU back end's runner: it replays the kernel graph on each step's plan and logits requests."""

from collections.abc import Sequence

from forkwright.kernels.cpu.graph import KernelGraph
from forkwright.kernels.cpu.inputs import CpuStepInputs
from forkwright.kernels.cpu.requests import RequestEncoder, RequestRecord, decode_output
from forkwright.protocol.errors import EngineError
from forkwright.protocol.step import LogitsRequest, SamplerOutput, StepPlan


class CpuRunner:
    """Defers a step with logit rows to `sample`, where its masks are known, so it releases the GIL once."""

    def __init__(self, graph: KernelGraph, inputs: CpuStepInputs, vocabulary_size: int) -> None:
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
        self._pending = self._inputs.write(plan, self.shares_prefixes)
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

    def _run(self, records: list[RequestRecord]) -> None:
        if self._graph is None:
            raise EngineError("The runner is closed")
        self._pending = []
        self._inputs.requests.write(records)
        self._graph.run()
