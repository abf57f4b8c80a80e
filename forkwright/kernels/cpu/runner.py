"""The CPU back end's runner: it replays the kernel graph on each step's plan and logits requests."""

from collections.abc import Callable, Sequence

from forkwright.kernels.cpu.graph import KernelGraph
from forkwright.kernels.cpu.inputs import CpuStepInputs
from forkwright.kernels.cpu.requests import EncodedRequests, full_mask
from forkwright.protocol.errors import EngineError
from forkwright.protocol.step import LogitsRequest, SamplerOutput, StepPlan


class CpuRunner:
    """Defers a step with logit rows to `sample`, where its masks are known, so it releases the GIL once."""

    def __init__(
        self, graph: KernelGraph, inputs: CpuStepInputs, vocabulary_size: int, on_close: Callable[[], None]
    ) -> None:
        self.shares_prefixes = True
        """Turn this off to measure what shared-prefix attention contributes. No result changes."""
        self._graph: KernelGraph | None = graph
        self._inputs = inputs
        self._vocabulary = full_mask(vocabulary_size), vocabulary_size
        self._on_close: Callable[[], None] | None = on_close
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
        encoded = EncodedRequests(requests, *self._vocabulary)
        if requests:
            self._run([encoded.records[number] for number in self._pending])
        return encoded.outputs()

    def replace_graph(self, graph: KernelGraph | None) -> None:
        previous, self._graph = self._graph, graph
        if previous:
            previous.close()

    def close(self) -> None:
        self.replace_graph(None)
        on_close, self._on_close = self._on_close, None
        if on_close:
            on_close()

    def _run(self, records: list[bytes]) -> None:
        if self._graph is None:
            raise EngineError("The runner is closed")
        self._pending = []
        self._inputs.requests.write_packed(records)
        self._graph.run()
