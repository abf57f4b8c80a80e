"""A cache group's pages in a torch tensor, on any device, with more of them in host memory."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_SLAB_BYTES = 2**28
"""A host pool is allocated in slabs of this size, since torch rounds pinned sizes up to a power of two."""


class TensorPool:
    """Copies use the current stream. Moves do not wait for it."""

    def __init__(self, device: Tensor, host_page_count: int) -> None:
        self._device = device
        self._slab_pages = max(_SLAB_BYTES // max(device.shape[1], 1), 1)
        self._slabs = []
        for first in range(0, host_page_count, self._slab_pages):
            shape = (min(self._slab_pages, host_page_count - first), device.shape[1])
            self._slabs.append(torch.empty(shape, dtype=torch.uint8, pin_memory=device.is_cuda))

    def move(self, source: int, destination: int) -> None:
        self._page(destination).copy_(self._page(source), non_blocking=self._device.is_cuda)

    def read(self, page: int, content: NDArray[np.uint8]) -> None:
        torch.from_numpy(content).copy_(self._page(page))

    def write(self, page: int, content: NDArray[np.uint8]) -> None:
        self._page(page).copy_(torch.from_numpy(content.copy()))  # torch rejects read-only arrays.

    def _page(self, page: int) -> Tensor:
        if page < len(self._device):
            return self._device[page]
        slab, row = divmod(page - len(self._device), self._slab_pages)
        return self._slabs[slab][row]
