"""Prefaults the KV pool's next pages on a background thread while the runner is idle.

The first write to fresh memory is slow, above all in a virtual machine. `benchmarks/kernels_prefault.py`
measures what prefaulting saves a prefill.
"""

import ctypes
import sys
import threading

import numpy as np
from numpy.typing import NDArray

_PAGES_AHEAD = 512
_MAX_BYTES_AHEAD = 256 << 20
_IDLE_SECONDS = 0.1
_SLICE_BYTES = 2 << 20
_MADV_POPULATE_WRITE = 23
"""Linux's advice to fault in a range for writing. It changes no byte, so it can safely race with a step."""


class Headroom:
    def __init__(self, memory: NDArray[np.uint8], page_bytes: int) -> None:
        self.is_in_step = False
        self._memory = memory
        self._page_bytes = page_bytes
        self._faulted_bytes = 0
        self._target_bytes = 0
        self._steps = 0
        self._closing = threading.Event()
        self._worker: threading.Thread | None = None

    def note_step(self, highest_page: int) -> None:
        """Prefault a fixed distance past `highest_page`, since pages are allocated from the lowest up."""
        ahead = min(_PAGES_AHEAD * self._page_bytes, _MAX_BYTES_AHEAD)
        self._target_bytes = max(
            self._target_bytes, min(highest_page * self._page_bytes + ahead, len(self._memory))
        )
        self._steps += 1
        if self._faulted_bytes < self._target_bytes and sys.platform == "linux" and not self._is_working():
            self._worker = threading.Thread(target=self._work, name="forkwright-headroom", daemon=True)
            self._worker.start()

    def close(self) -> None:
        self._closing.set()
        if self._worker:
            self._worker.join()
        self._memory = np.empty(0, np.uint8)

    def _is_working(self) -> bool:
        return self._worker is not None and self._worker.is_alive()

    def _work(self) -> None:
        advise, steps = ctypes.CDLL(None).madvise, self._steps
        while self._faulted_bytes < self._target_bytes and not self._closing.wait(_IDLE_SECONDS):
            while self._faulted_bytes < self._target_bytes and self._steps == steps and not self.is_in_step:
                start = ctypes.c_void_p(self._memory.ctypes.data + self._faulted_bytes)
                size = min(_SLICE_BYTES, len(self._memory) - self._faulted_bytes)
                advise(start, ctypes.c_size_t(size), _MADV_POPULATE_WRITE)  # Fails harmlessly on old Linux.
                self._faulted_bytes += size
            steps = self._steps
