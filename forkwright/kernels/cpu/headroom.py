"""Takes the pool's next memory while the runner is idle.

The first write to new memory is slow, above all in a virtual machine: up to a fifth of a burst of prompts.
"""

import ctypes
import sys
import threading

import numpy as np
from numpy.typing import NDArray

_PAGES_AHEAD = 512
_MOST_BYTES_AHEAD = 256 << 20
_IDLE_SECONDS = 0.1
_SLICE_BYTES = 2 << 20
_MADV_POPULATE_WRITE = 23
"""Linux's advice to back a range with memory. It changes no byte, so a step may overtake it."""


class Headroom:
    def __init__(self, memory: NDArray[np.uint8], page_bytes: int) -> None:
        self.is_in_step = False
        self._memory = memory
        self._page_bytes = page_bytes
        self._ready = 0
        self._wanted = 0
        self._steps = 0
        self._closing = threading.Event()
        self._worker: threading.Thread | None = None

    def note_step(self, highest_page: int) -> None:
        """Pages are handed out from the lowest up."""
        ahead = min(_PAGES_AHEAD * self._page_bytes, _MOST_BYTES_AHEAD)
        self._wanted = max(self._wanted, min(highest_page * self._page_bytes + ahead, len(self._memory)))
        self._steps += 1
        if self._ready < self._wanted and sys.platform == "linux" and not self._is_working():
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
        while self._ready < self._wanted and not self._closing.wait(_IDLE_SECONDS):
            while self._ready < self._wanted and self._steps == steps and not self.is_in_step:
                start = ctypes.c_void_p(self._memory.ctypes.data + self._ready)
                size = min(_SLICE_BYTES, len(self._memory) - self._ready)
                advise(start, ctypes.c_size_t(size), _MADV_POPULATE_WRITE)  # An older kernel just refuses.
                self._ready += size
            steps = self._steps
