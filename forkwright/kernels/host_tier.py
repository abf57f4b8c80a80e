"""KV cache offloading: second page pools in host memory, and access to the bytes of all pools."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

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

if TYPE_CHECKING:
    from torch import Tensor

    from forkwright.kernels.tensor_pool import TensorPool


class _ArrayPool:
    """A cache group's pages in the CPU kernels' own pool, and then in a second one."""

    def __init__(self, own: NDArray[np.uint8], host_page_count: int) -> None:
        self._own = own
        self._host = np.empty((host_page_count, own.shape[1]), np.uint8)

    def move(self, source: int, destination: int) -> None:
        self.write(destination, self._page(source))

    def read(self, page: int, content: NDArray[np.uint8]) -> None:
        content[:] = self._page(page)

    def write(self, page: int, content: NDArray[np.uint8]) -> None:
        self._page(page)[:] = content

    def _page(self, page: int) -> NDArray[np.uint8]:
        return self._own[page, :] if page < len(self._own) else self._host[page - len(self._own), :]


def _pool(memory: Tensor | NDArray[np.uint8], host_page_count: int) -> TensorPool | _ArrayPool:
    if isinstance(memory, np.ndarray):
        return _ArrayPool(memory, host_page_count)
    from forkwright.kernels.tensor_pool import TensorPool

    return TensorPool(memory, host_page_count)


class HostTier:
    """Wraps a runner of any back end, and does each plan's `page_moves` before its forward pass."""

    def __init__(
        self, runner: Runner, memory: Pools[Tensor] | Pools[NDArray[np.uint8]], cache_layout: CacheLayout
    ) -> None:
        self.runner = runner
        self.cache_layout = cache_layout
        self.page_format = type(runner).__name__, str(memory.full.device).partition(":")[0]
        """Identifies the format of a page's bytes, together with the runtime's options."""
        self._pools = list(map(_pool, memory, cache_layout.host_pages))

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
            self._pools[kind].move(source, destination)

    def read(self, kind: CacheKind, pages: Sequence[int]) -> NDArray[np.uint8]:
        """Copy out the bytes of `pages`. Call it only between steps."""
        contents = np.empty((len(pages), self.cache_layout.page_bytes[kind]), np.uint8)
        for page, content in zip(pages, contents, strict=True):
            self._pools[kind].read(page, content)
        return contents

    def write(self, kind: CacheKind, pages: Sequence[int], contents: NDArray[np.uint8]) -> None:
        """Overwrite `pages`. Call it only between steps."""
        for page, content in zip(pages, contents, strict=True):
            self._pools[kind].write(page, content)
