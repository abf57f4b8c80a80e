"""KV cache offloading: a second page pool in host memory, and access to the bytes of both pools."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forkwright.protocol.step import LogitsRequest, Runner, SamplerOutput, StepPlan

_SLAB_BYTES = 2**28
"""The host pool is allocated in slabs of this size, since torch rounds pinned sizes up to a power of two."""


class HostTier:
    """Wraps a runner of any back end, and does each plan's `page_moves` before its forward pass.

    The copies use the step's own stream, which keeps them in order with it.
    """

    def __init__(self, runner: Runner, memory: Tensor, host_page_count: int) -> None:
        self.page_count, page_bytes = memory.shape
        self.page_bytes = page_bytes
        self.layout = type(runner).__name__, memory.device.type
        """Identifies the format of a page's bytes, together with the runtime's options."""
        self.runner = runner
        self._slab_pages = max(_SLAB_BYTES // page_bytes, 1)
        self._memories = [memory]
        for first in range(0, host_page_count, self._slab_pages):
            shape = (min(self._slab_pages, host_page_count - first), page_bytes)
            self._memories.append(torch.empty(shape, dtype=torch.uint8, pin_memory=memory.is_cuda))

    def forward(self, plan: StepPlan) -> None:
        self.move(plan.page_moves)
        self.runner.forward(plan)

    def sample(self, requests: Sequence[LogitsRequest]) -> list[SamplerOutput]:
        return self.runner.sample(requests)

    def close(self) -> None:
        self._memories.clear()
        self.runner.close()

    def move(self, moves: Sequence[tuple[int, int]]) -> None:
        for source, destination in moves:
            self._page(destination).copy_(self._page(source), non_blocking=self._memories[0].is_cuda)

    def read(self, pages: Sequence[int]) -> NDArray[np.uint8]:
        """Copy out the bytes of `pages`. Call it only between steps."""
        contents = np.empty((len(pages), self.page_bytes), np.uint8)
        for page, content in zip(pages, contents, strict=True):
            torch.from_numpy(content).copy_(self._page(page))
        return contents

    def write(self, pages: Sequence[int], contents: NDArray[np.uint8]) -> None:
        """Overwrite `pages`, only between steps. Rows are copied first, as torch rejects read-only arrays."""
        for page, content in zip(pages, contents, strict=True):
            self._page(page).copy_(torch.from_numpy(content.copy()))

    def _page(self, number: int) -> Tensor:
        if number < self.page_count:
            return self._memories[0][number]
        slab, page = divmod(number - self.page_count, self._slab_pages)
        return self._memories[1 + slab][page]
