"""KV cache offloading: second page pools in host memory, and access to the bytes of all pools."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forkwright.protocol.step import (
    CacheKind,
    CacheLayout,
    LogitsRequest,
    PageMove,
    Pools,
    Runner,
    SamplerOutput,
    StepPlan,
)

_SLAB_BYTES = 2**28
"""A host pool is allocated in slabs of this size, since torch rounds pinned sizes up to a power of two."""


class _PoolMemory:
    """One group's pages, on the device and then in host memory."""

    def __init__(self, device: Tensor, host_page_count: int) -> None:
        self._device = device
        self._slab_pages = max(_SLAB_BYTES // max(device.shape[1], 1), 1)
        self._slabs = []
        for first in range(0, host_page_count, self._slab_pages):
            shape = (min(self._slab_pages, host_page_count - first), device.shape[1])
            self._slabs.append(torch.empty(shape, dtype=torch.uint8, pin_memory=device.is_cuda))

    def __getitem__(self, page: int) -> Tensor:
        if page < len(self._device):
            return self._device[page]
        slab, row = divmod(page - len(self._device), self._slab_pages)
        return self._slabs[slab][row]


class HostTier:
    """Wraps a runner of any back end, and does each plan's `page_moves` before its forward pass.

    The copies use the step's own stream, which keeps them in order with it.
    """

    def __init__(self, runner: Runner, memory: Pools[Tensor], cache_layout: CacheLayout) -> None:
        self.runner = runner
        self.cache_layout = cache_layout
        self.page_format = type(runner).__name__, memory.full.device.type
        """Identifies the format of a page's bytes, together with the runtime's options."""
        self._is_cuda = memory.full.is_cuda
        self._pools = list(map(_PoolMemory, memory, cache_layout.host_pages))

    def forward(self, plan: StepPlan) -> None:
        self.move(plan.page_moves)
        self.runner.forward(plan)

    def sample(self, requests: Sequence[LogitsRequest]) -> list[SamplerOutput]:
        return self.runner.sample(requests)

    def close(self) -> None:
        self._pools.clear()
        self.runner.close()

    def move(self, moves: Sequence[PageMove]) -> None:
        for kind, source, destination in moves:
            self._pools[kind][destination].copy_(self._pools[kind][source], non_blocking=self._is_cuda)

    def read(self, kind: CacheKind, pages: Sequence[int]) -> NDArray[np.uint8]:
        """Copy out the bytes of `pages`. Call it only between steps."""
        contents = np.empty((len(pages), self.cache_layout.page_bytes[kind]), np.uint8)
        for page, content in zip(pages, contents, strict=True):
            torch.from_numpy(content).copy_(self._pools[kind][page])
        return contents

    def write(self, kind: CacheKind, pages: Sequence[int], contents: NDArray[np.uint8]) -> None:
        """Overwrite `pages`, only between steps. Rows are copied first, as torch rejects read-only arrays."""
        for page, content in zip(pages, contents, strict=True):
            self._pools[kind][page].copy_(torch.from_numpy(content.copy()))
