"""Adapters' updates. A matrix has all of them side by side, and each row is masked to its own.

So a step's launches are the same whichever adapters it mixes, as a graph needs.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from forkwright.kernels.interface import LoraWeights
from forkwright.kernels.triton.transfers import staged, within
from forkwright.protocol.step import Chunk


class _Stack(NamedTuple):
    down: Tensor
    up: Tensor
    owners: Tensor
    """The adapter that each line of `down` belongs to."""


class LoraStacks:
    def __init__(self, step_tokens: int, device: torch.device, dtype: torch.dtype) -> None:
        self.in_play = 0
        """How many adapters the step computes: all, or none. Graphs are kept apart by it."""
        self._count = 0
        self._dtype = dtype
        self._stacks: dict[int, _Stack] = {}
        self._of_rows = torch.zeros(step_tokens, dtype=torch.int32, device=device)

    def add(self, updates: Iterable[tuple[object, LoraWeights]]) -> None:
        stacks = {id(matrix): self._extended(matrix, update) for matrix, update in updates}
        self._stacks |= stacks
        self._count += 1

    def begin_step(self, chunks: list[Chunk]) -> None:
        self.in_play = self._count if any(chunk.adapter for chunk in chunks) else 0
        if self.in_play:
            numbers = np.array([chunk.adapter for chunk in chunks for _ in chunk.tokens], np.int32)
            self._of_rows[: len(numbers)].copy_(staged(numbers, self._of_rows.device), non_blocking=True)

    def check(self, chunks: list[Chunk]) -> None:
        if named := [chunk.adapter for chunk in chunks if chunk.adapter]:
            within(np.array(named), self._count + 1, "chunk's adapter")

    def update(self, rows: Tensor, matrix: object, residual: Tensor | None) -> Tensor | None:
        """`residual`, and what each row's adapter adds to its product with `matrix`."""
        stack = self._stacks.get(id(matrix)) if self.in_play else None
        if stack is None:
            return residual
        inner = functional.linear(rows, stack.down).where(self._of_rows[: len(rows), None] == stack.owners, 0)
        return functional.linear(inner, stack.up) if residual is None else residual.addmm(inner, stack.up.T)

    def _extended(self, matrix: object, update: LoraWeights) -> _Stack:
        down, up = (part.to(self._of_rows.device, self._dtype) for part in (update.down, update.up))
        owners = self._of_rows.new_full([len(down)], self._count + 1)
        if old := self._stacks.get(id(matrix)):
            return _Stack(
                torch.cat([old.down, down]), torch.cat([old.up, up], 1), torch.cat([old.owners, owners])
            )
        return _Stack(down, up, owners)
