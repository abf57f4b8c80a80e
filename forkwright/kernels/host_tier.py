"""KV cache offloading: second page pools in host memory, and access to the bytes of all pools."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from forkwright.protocol.step import (
    CacheKind,
    CacheLayout,
    LogitsRequest,
    Overlap,
    PageMove,
    PendingOutputs,
    Pools,
    Runner,
    SamplerOutput,
    StepPlan,
)

if TYPE_CHECKING:
    from torch import Tensor

    from forkwright.kernels.copy_stream import CopyStream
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


def _copy_stream(memory: Tensor | NDArray[np.uint8]) -> CopyStream | None:
    if isinstance(memory, np.ndarray) or not memory.is_cuda:
        return None
    from forkwright.kernels.copy_stream import CopyStream

    return CopyStream(memory.device)


class HostTier:
    """Wraps a runner of any back end, and does each plan's `page_moves` before its forward pass."""

    def __init__(
        self,
        runner: Runner,
        memory: Pools[Tensor] | Pools[NDArray[np.uint8]],
        cache_layout: CacheLayout,
        overlap: Overlap = Overlap(),  # noqa: B008
        exported: Callable[[Sequence[int]], NDArray[np.float32]] | None = None,
    ) -> None:
        self.exported = exported
        """The back end's `Kernels.exported`."""
        self.runner = runner
        self.cache_layout = cache_layout
        self.overlap = overlap
        self.page_format = type(runner).__name__, str(memory.full.device).partition(":")[0]
        """Identifies the format of a page's bytes, together with the runtime's options."""
        self._pools = list(map(_pool, memory, cache_layout.host_pages))
        self._copies = _copy_stream(memory.full)
        self._last_plan: StepPlan | None = None
        """The step that may still be running, or None if something else has touched the pools since."""

    def forward(self, plan: StepPlan) -> None:
        with self._watching_device():
            self.move(plan.page_moves)
            if self._copies:
                self._copies.begin_step()
                self._last_plan = plan
            self.runner.forward(plan)

    def sample(self, requests: Sequence[LogitsRequest]) -> Sequence[SamplerOutput]:
        with self._watching_device():
            outputs = self.runner.sample(requests)
        return PendingOutputs(partial(self._wait, outputs)) if self._copies else outputs

    def close(self) -> None:
        self._pools.clear()
        self.exported = None
        self.runner.close()

    def move(self, moves: Sequence[PageMove]) -> None:
        if moves:
            with self._copies.copying(self._concern_last_step(moves)) if self._copies else nullcontext():
                for kind, source, destination in moves:
                    self._pools[kind].move(source, destination)

    def read(self, kind: CacheKind, pages: Sequence[int]) -> NDArray[np.uint8]:
        """Copy out the bytes of `pages`, as they are after the steps launched so far."""
        if self._copies:
            self._copies.wait()
        contents = np.empty((len(pages), self.cache_layout.page_bytes[kind]), np.uint8)
        for page, content in zip(pages, contents, strict=True):
            self._pools[kind].read(page, content)
        return contents

    def write(self, kind: CacheKind, pages: Sequence[int], contents: NDArray[np.uint8]) -> None:
        """Overwrite `pages`, after the steps launched so far."""
        self._last_plan = None
        for page, content in zip(pages, contents, strict=True):
            self._pools[kind].write(page, content)

    def _wait(self, outputs: Sequence[SamplerOutput]) -> list[SamplerOutput]:
        with self._watching_device():
            return list(outputs)

    def _concern_last_step(self, moves: Sequence[PageMove]) -> bool:
        """Evicted pages are the least recently used, so they seldom do."""
        if (plan := self._last_plan) is None:
            return True
        used = Pools(
            set(chain(*plan.page_copies, *(chunk.pages for chunk in plan.chunks))),
            set(chain(*plan.window_copies, *(chunk.window_pages for chunk in plan.chunks))),
            {page for chunk in plan.chunks for page in (chunk.state, *dict(chunk.saves).values())},
        )
        return any(source in used[kind] or destination in used[kind] for kind, source, destination in moves)

    @contextmanager
    def _watching_device(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError:
            if self._copies:
                self._copies.check_device()
            raise
