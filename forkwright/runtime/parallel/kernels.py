"""Wraps a kernel back end with the collectives of tensor and sequence parallelism."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from forkwright.kernels.cpu.backend import CpuKernels
from forkwright.kernels.interface import Activation, Attention, Kernels
from forkwright.kernels.layer_weights import FeedForward, LoraWeights, Routing
from forkwright.kernels.projection import Projection
from forkwright.protocol.step import CacheKind
from forkwright.runtime.parallel.tensor_split import TensorSplit
from forkwright.runtime.parallel.weights import RowParallelProjection

Collective = Callable[..., None]
"""An all-reduce, a broadcast or a merge. It changes the step's rows in place."""


@dataclass(frozen=True)
class _RowParallelMatrix:
    matrix: Any


class ShardedKernels:
    """All-reduces the output of each row-parallel matrix and mixture of experts. Delegates the rest."""

    def __init__(self, kernels: Kernels[Any, Any, Any], split: TensorSplit, has_sinks: bool = True) -> None:
        """The merge must count a sink once, so only one rank of a sequence-parallel group `has_sinks`."""
        self.all_reduce: Collective | None = None
        """Set once the tensor-parallel group has connected, if there is one."""
        self.merge_attention: Collective | None = None
        """The same for the sequence-parallel group."""
        self._has_sinks = has_sinks
        self._kernels = kernels
        # The all-reduce must count the residual once, so only the group's first rank adds it.
        self._adds_residual = split.rank == 0
        self._split = split

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernels, name)

    def matrix(self, *parts: Projection) -> Any:
        matrix = self._kernels.matrix(*parts)
        return _RowParallelMatrix(matrix) if isinstance(parts[0], RowParallelProjection) else matrix

    def mixture(
        self, experts: Iterable[FeedForward], routing: Routing, activation: Activation
    ) -> Callable[[Any, Any], Any]:
        """Every rank has the whole router and a slice of every expert, so routing cannot skew the load."""
        mix = self._kernels.mixture(map(self._slice_expert, experts), routing, activation)
        return lambda rows, scores: self._reduced(mix(rows, scores))

    def add_adapter(self, loras: Iterable[tuple[Any, LoraWeights]]) -> None:
        self._kernels.add_adapter(
            (matrix.matrix if isinstance(matrix, _RowParallelMatrix) else matrix, lora)
            for matrix, lora in loras
        )

    def linear(self, rows: Any, matrix: Any, residual: Any = None) -> Any:
        if not isinstance(matrix, _RowParallelMatrix):
            return self._kernels.linear(rows, matrix, residual)
        partial_sums = self._kernels.linear(rows, matrix.matrix, residual if self._adds_residual else None)
        return self._reduced(partial_sums)

    def attend(self, queries: Any, attention: Attention, sinks: Any = None) -> Any:
        if not self.merge_attention or attention.kind != CacheKind.FULL:
            return self._kernels.attend(queries, attention, sinks)
        outputs, log_sums = self._kernels.attend_part(queries, attention, sinks if self._has_sinks else None)
        self.run_collective(self.merge_attention, outputs, log_sums)
        return outputs

    def run_collective(self, collective: Collective, *rows: Any) -> None:
        """The CPU back end records operations instead of running them, so there it becomes a callback."""
        if isinstance(self._kernels, CpuKernels):
            self._kernels.add_callback(lambda *memories: collective(*map(torch.from_numpy, memories)), *rows)
        else:
            collective(*rows)

    def _slice_expert(self, expert: FeedForward) -> FeedForward:
        (gate, up, down), kept = expert, self._split.units(expert.up.outputs)
        units = slice(kept.start, kept.stop)
        return FeedForward(gate and gate.take_outputs(units), up.take_outputs(units), down.take_inputs(units))

    def _reduced(self, partial_sums: Any) -> Any:
        if self.all_reduce:
            self.run_collective(self.all_reduce, partial_sums)
        return partial_sums
