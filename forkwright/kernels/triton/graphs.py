"""Captures and replays CUDA graphs, one per bucket of step sizes, so that a step costs one launch."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor


class Graphs:
    """A cache of CUDA graphs. They share a memory pool, so an output is valid only until the next replay."""

    def __init__(self) -> None:
        cuda: Any = torch.cuda
        self._stream = cuda.Stream()
        self._memory = cuda.graph_pool_handle()
        self._captured: dict[Hashable, tuple[torch.cuda.CUDAGraph, Tensor]] = {}

    def run(
        self, key: Hashable, compute: Callable[[], Tensor], warm_up: Callable[[], Tensor] | None = None
    ) -> Tensor:
        """Replay the graph for `key`, capturing `compute` first if there is none.

        `compute` must read only memory that outlives the graphs. Its kernels must run once before a capture,
        so unless it is idempotent, give a `warm_up` that launches the same kernels to no effect.
        """
        if key not in self._captured:
            self._captured[key] = self._capture(compute, warm_up or compute)
        graph, output = self._captured[key]
        graph.replay()
        return output

    def _capture(
        self, compute: Callable[[], Tensor], warm_up: Callable[[], Tensor]
    ) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        # Triton's compilation and cuBLAS's workspace for this stream cannot be part of a capture.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            warm_up()
        torch.cuda.current_stream().wait_stream(self._stream)
        graph = torch.cuda.CUDAGraph()
        # Users' tools may be using the device from other threads.
        with torch.cuda.graph(graph, self._memory, self._stream, capture_error_mode="thread_local"):
            output = compute()
        return graph, output
