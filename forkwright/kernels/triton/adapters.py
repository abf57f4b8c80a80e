"""Batched LoRA. Each matrix stacks the weights of all adapters, and a mask selects each row's adapter.

A step therefore launches the same kernels for any mix of adapters, as a CUDA graph requires.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from forkwright.kernels.chunk_tables import within
from forkwright.kernels.layer_weights import LoraWeights
from forkwright.kernels.triton.transfers import staged
from forkwright.protocol.step import Chunk


class _Stack(NamedTuple):
    down: Tensor
    up: Tensor
    adapter_ids: Tensor
    """The adapter that each row of `down` belongs to."""


class LoraStacks:
    def __init__(self, step_tokens: int, device: torch.device, dtype: torch.dtype) -> None:
        self.active_count = 0
        """How many adapters this step computes: all or none. It is part of a CUDA graph's key."""
        self.count = 0
        self._dtype = dtype
        self._stacks: dict[int, _Stack] = {}
        self._row_adapters = torch.zeros(step_tokens, dtype=torch.int32, device=device)

    def add(self, updates: Iterable[tuple[object, LoraWeights]]) -> None:
        stacks = {id(matrix): self._extended(matrix, update) for matrix, update in updates}
        self._stacks |= stacks
        self.count += 1

    def begin_step(self, chunks: list[Chunk]) -> None:
        self.active_count = self.count if any(chunk.adapter for chunk in chunks) else 0
        if self.active_count:
            ids = np.array([chunk.adapter for chunk in chunks for _ in chunk.tokens], np.int32)
            self._row_adapters[: len(ids)].copy_(staged(ids, self._row_adapters.device), non_blocking=True)

    def check(self, chunks: list[Chunk]) -> None:
        if named := [chunk.adapter for chunk in chunks if chunk.adapter]:
            within(np.array(named), self.count + 1, "chunk's adapter")

    def update(self, rows: Tensor, matrix: object, residual: Tensor | None) -> Tensor | None:
        """`residual` plus each row's LoRA delta for `matrix`."""
        stack = self._stacks.get(id(matrix)) if self.active_count else None
        if stack is None:
            return residual
        inner = functional.linear(rows, stack.down).where(
            self._row_adapters[: len(rows), None] == stack.adapter_ids, 0
        )
        return functional.linear(inner, stack.up) if residual is None else residual.addmm(inner, stack.up.T)

    def _extended(self, matrix: object, update: LoraWeights) -> _Stack:
        down, up = (part.to(self._row_adapters.device, self._dtype) for part in (update.down, update.up))
        adapter_ids = self._row_adapters.new_full([len(down)], self.count + 1)
        if old := self._stacks.get(id(matrix)):
            return _Stack(
                torch.cat([old.down, down]),
                torch.cat([old.up, up], 1),
                torch.cat([old.adapter_ids, adapter_ids]),
            )
        return _Stack(down, up, adapter_ids)
