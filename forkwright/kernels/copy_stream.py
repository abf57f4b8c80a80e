"""A second CUDA stream, on which pages move to and from host memory while a step computes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from forkwright.protocol.errors import DeviceLostError


class CopyStream:
    def __init__(self, device: torch.device) -> None:
        self._cuda: Any = torch.cuda
        self._device = device
        self._stream = self._cuda.Stream(device)
        self._before_last_step = self._compute.record_event()

    @property
    def _compute(self) -> Any:
        return self._cuda.current_stream(self._device)

    def begin_step(self) -> None:
        self._before_last_step = self._compute.record_event()

    @contextmanager
    def copying(self, after_last_step: bool) -> Iterator[None]:
        """Copies in this block follow all earlier steps, or all but the last. Later steps follow them."""
        if after_last_step:
            self._stream.wait_stream(self._compute)
        else:
            self._stream.wait_event(self._before_last_step)
        with self._cuda.stream(self._stream):
            yield
        self._compute.wait_stream(self._stream)

    def wait(self) -> None:
        """Wait for the copies, so that the host may touch its pages."""
        self._stream.synchronize()

    def check_device(self) -> None:
        """After a fault such as an illegal address, every call on the device fails. Others pass."""
        try:
            self._cuda.synchronize(self._device)
        except RuntimeError as error:
            raise DeviceLostError(f"The GPU has failed, and needs a new process: {error}") from error
