"""Runs steps on the GPU. All work goes to one CUDA stream, whose order is the only synchronization."""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from forkwright.kernels.chunk_tables import within
from forkwright.kernels.triton.adapters import LoraStacks
from forkwright.kernels.triton.buckets import Bucket
from forkwright.kernels.triton.graphs import Graphs
from forkwright.kernels.triton.images import DeviceImages
from forkwright.kernels.triton.inputs import StepArrays, TritonStepInputs
from forkwright.kernels.triton.outputs import DeviceOutputs, fetch
from forkwright.kernels.triton.pages import TritonPagePool
from forkwright.kernels.triton.recurrent import TritonStatePool
from forkwright.kernels.triton.transfers import download, upload
from forkwright.protocol.errors import EngineError
from forkwright.protocol.step import Chunk, LogitsRequest, Pools, SamplerOutput, StepPlan, TokenSamplingParams

LOGITS_AT_ONCE = 2**26
"""Bounds the memory for sampling, however many rows want logits. 256 rows of most vocabularies fit."""

_MAX_GRAPH_ROWS = 512
"""Larger steps run without a CUDA graph, since their compute already hides the launch overhead."""

_MAX_TOKENS = 2**31


@dataclass(frozen=True)
class TritonModel:
    pools: tuple[TritonPagePool, TritonPagePool]
    """The KV pools, by `CacheKind`."""
    states: TritonStatePool
    body: Callable[[Bucket, StepArrays], Tensor]
    """Computes the final hidden states of every row. This is the part that CUDA graphs capture."""
    head: Callable[[Tensor], Tensor]
    """Computes logits. It runs outside the graphs, so that they do not depend on the number of logit rows."""
    table_sizes: list[int]
    """The rows of each embedding table and LM head. A token must be in all of them."""
    adapters: LoraStacks
    images: DeviceImages


class TritonRunner:
    def __init__(self, model: TritonModel, buckets: list[Bucket], uses_graphs: bool) -> None:
        self._model = model
        self._buckets = buckets
        self._device = model.states.memory.device
        pools = *model.pools, model.states
        page_counts = Pools(*(len(pool.memory) if pool.page_bytes else None for pool in pools))
        token_count = min(model.table_sizes, default=_MAX_TOKENS)
        self._inputs = TritonStepInputs(buckets[-1], page_counts, token_count, self._device)
        self._hidden_states = torch.empty(0)
        self._logit_rows = np.empty(0, np.int64)
        self._sampled = torch.empty(0)
        """The tokens of the last step's outputs."""
        self._launched: deque[Callable[[], object]] = deque()
        self._graphs: Graphs | None = None
        if uses_graphs:
            with self._on_device():
                self._graphs = Graphs()
                self._warm_up()

    def forward(self, plan: StepPlan) -> None:
        rows, max_rows = sum(len(chunk.tokens) for chunk in plan.chunks), self._buckets[-1].rows
        if rows > max_rows:
            raise EngineError(f"The step has {rows} rows, but step_tokens is {max_rows}")
        bucket = self._buckets[bisect_left(self._buckets, rows, key=attrgetter("rows"))]
        logit_rows = within(np.array(plan.logit_rows, np.int64), rows, "logit row")
        with self._on_device():
            copies = [
                (pool, within(np.array(pairs, np.int64), len(pool.memory), "page"))
                for pool, pairs in zip(self._model.pools, (plan.page_copies, plan.window_copies), strict=True)
                if pairs and pool.page_bytes
            ]
            self._model.adapters.check(plan.chunks)
            packed = self._inputs.lay_out(plan.chunks, bucket, len(self._sampled))
            self._limit_lead()
            self._model.adapters.begin_step(plan.chunks)
            self._model.images.begin_step(plan.chunks)
            self._logit_rows = logit_rows
            for pool, pairs in copies:
                pool.copy(upload(pairs, self._device))
            if self._inputs.send(packed) and self._graphs:
                self._graphs.clear()
            if packed[:rows].min(initial=0) < 0:
                self._feed_tokens(rows)
            if rows:
                self._run(bucket)

    def sample(self, requests: Sequence[LogitsRequest]) -> Sequence[SamplerOutput]:
        if len(requests) != len(self._logit_rows):
            raise EngineError(
                f"The step has {len(self._logit_rows)} logit rows, but {len(requests)} requests"
            )
        if not requests:
            return []
        with self._on_device():
            rows = upload(self._logit_rows, self._device)
            batch_size = max(LOGITS_AT_ONCE // max(self._model.table_sizes), 1)
            batches = [slice(first, first + batch_size) for first in range(0, len(requests), batch_size)]
            outputs = [DeviceOutputs(self._logits(rows[batch]), requests[batch]) for batch in batches]
            self._sampled = torch.cat([each.tokens for each in outputs])
            return fetch(outputs)

    def close(self) -> None:
        if not hasattr(self, "_model"):
            return
        # A device that has failed raises at every call.
        with self._on_device(), suppress(RuntimeError):
            wait = download(self._inputs.array[:1])
            wait()
            self._graphs = None
            del self._model, self._inputs, self._hidden_states, self._sampled
            torch.cuda.empty_cache()

    def _on_device(self) -> torch.cuda.device:
        """Select the device, since Triton launches on the thread's current one. On the CPU, a no-op."""
        if not hasattr(self, "_model"):
            raise EngineError("The runner is closed")
        return torch.cuda.device(self._model.states.memory.get_device())

    def _limit_lead(self) -> None:
        """Steps that sample nothing are never waited for. Many in a queue would hold up new requests."""
        self._launched.append(download(self._inputs.array[:1]))
        if len(self._launched) > 1:
            self._launched.popleft()()

    def _feed_tokens(self, rows: int) -> None:
        """Replace each `~i` by the last step's token. One that failed becomes 0, and is discarded."""
        tokens = self._inputs.array[:rows]
        tokens.copy_(tokens.where(tokens >= 0, self._sampled.clamp(min=0)[(~tokens).clamp(min=0)]))

    def _run(self, bucket: Bucket) -> None:
        def compute() -> Tensor:
            return self._model.body(bucket, StepArrays.of(self._inputs.array, bucket))

        def compute_padding() -> Tensor:
            """A real step cannot run twice, since it may overwrite the recurrent states that it reads."""
            padding = upload(self._inputs.lay_out([], bucket), self._device)
            return self._model.body(bucket, StepArrays.of(padding, bucket))

        if self._graphs and bucket.rows <= _MAX_GRAPH_ROWS:
            key = bucket.rows, self._model.adapters.active_count
            self._hidden_states = self._graphs.run(key, compute, compute_padding)
        else:
            self._hidden_states = compute()

    def _logits(self, rows: Tensor) -> Tensor:
        return self._model.head(self._hidden_states.index_select(0, rows))

    def _warm_up(self) -> None:
        """Compile and capture before the first request. Smaller graphs reuse the largest one's memory."""
        adapters = self._model.adapters
        for bucket, count in product(reversed(self._buckets), sorted({0, adapters.count})):
            adapters.active_count = count
            self._inputs.send(self._inputs.lay_out([], bucket))
            self._run(bucket)
        self.forward(StepPlan([Chunk([0], 0, [0], window_pages=[0])], [0], [(0, 0)], [(0, 0)]))
        list(self.sample([LogitsRequest(TokenSamplingParams(key=0, top_p=0.5), logprob=True)]))
