"""Asynchronous copies to the device, and bounds checks for indices, which kernels do not check."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from forkwright.protocol.errors import EngineError


def within(numbers: NDArray[Any], end: int, name: str) -> NDArray[Any]:
    if numbers.size and (numbers.min() < 0 or numbers.max() >= end):
        raise EngineError(f"The step has a {name} outside 0 to {end - 1}")
    return numbers


def staged(numbers: NDArray[Any], device: torch.device) -> Tensor:
    """Pin `numbers` for a non-blocking copy. torch reuses pinned memory only once such copies are done."""
    source = torch.from_numpy(numbers)
    return source.pin_memory() if device.type == "cuda" else source


def upload(numbers: NDArray[Any], device: torch.device) -> Tensor:
    return staged(numbers, device).to(device, non_blocking=True)
