"""CUDA graphs, one for each size of step, so that a step costs one launch."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor


class Graphs:
    """They share their memory, so an output is good only until the next replay."""

    def __init__(self) -> None:
        cuda: Any = torch.cuda
        self._stream = cuda.Stream()
        self._memory = cuda.graph_pool_handle()
        self._captured: dict[Hashable, tuple[torch.cuda.CUDAGraph, Tensor]] = {}

    def run(self, kind: Hashable, compute: Callable[[], Tensor]) -> Tensor:
        """`compute` must read only memory that outlives the graphs, and be harmless to repeat."""
        if kind not in self._captured:
            self._captured[kind] = self._capture(compute)
        graph, output = self._captured[kind]
        graph.replay()
        return output

    def _capture(self, compute: Callable[[], Tensor]) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        # Triton's compilation and cuBLAS's workspace for this stream cannot be part of a capture.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            compute()
        torch.cuda.current_stream().wait_stream(self._stream)
        graph = torch.cuda.CUDAGraph()
        # Users' tools may be using the device from other threads.
        with torch.cuda.graph(graph, self._memory, self._stream, capture_error_mode="thread_local"):
            output = compute()
        return graph, output
