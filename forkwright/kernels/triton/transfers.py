"""Copies to and from the device that do not wait for it."""

from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def staged(numbers: NDArray[Any], device: torch.device) -> Tensor:
    """Pin `numbers` for a non-blocking copy. torch reuses pinned memory only once such copies are done."""
    source = torch.from_numpy(numbers)
    return source.pin_memory() if device.type == "cuda" else source


def upload(numbers: NDArray[Any], device: torch.device) -> Tensor:
    return staged(numbers, device).to(device, non_blocking=True)


def download(numbers: Tensor) -> Callable[[], Tensor]:
    """Start a copy to the host. The result waits for that copy only, and not for work launched after it."""
    if not numbers.is_cuda:
        return lambda: numbers
    copy = torch.empty_like(numbers, device="cpu", pin_memory=True).copy_(numbers, non_blocking=True)
    stream: Any = torch.cuda.current_stream()
    done = stream.record_event()

    def wait() -> Tensor:
        done.synchronize()
        return copy

    return wait
