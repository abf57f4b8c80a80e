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
        self._warmed: set[Hashable] = set()
        self._captured: dict[Hashable, tuple[torch.cuda.CUDAGraph, Tensor]] = {}

    def run(
        self, key: Hashable, compute: Callable[[], Tensor], warm_up: Callable[[], Tensor] | None = None
    ) -> Tensor:
        """Replay the graph for `key`, capturing `compute` first if there is none.

        `compute` must read only memory that outlives the graphs. Its kernels must run once before a capture,
        so unless it is idempotent, give a `warm_up` that launches the same kernels to no effect.
        """
        if key not in self._captured:
            if key not in self._warmed:
                self._warm_up(warm_up or compute)
                self._warmed.add(key)
            self._captured[key] = self._capture(compute)
        graph, output = self._captured[key]
        graph.replay()
        return output

    def clear(self) -> None:
        """Capturing again runs nothing, so one rank can do it without the others joining its collectives."""
        self._captured.clear()
        self._memory = torch.cuda.graph_pool_handle()

    def _warm_up(self, warm_up: Callable[[], Tensor]) -> None:
        """Triton's compilation and cuBLAS's workspace for this stream cannot be part of a capture."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            warm_up()
        torch.cuda.current_stream().wait_stream(self._stream)

    def _capture(self, compute: Callable[[], Tensor]) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        graph = torch.cuda.CUDAGraph()
        # Users' tools may be using the device from other threads.
        with torch.cuda.graph(graph, self._memory, self._stream, capture_error_mode="thread_local"):
            output = compute()
        return graph, output
