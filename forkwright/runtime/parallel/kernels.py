"""A back end that talks to the other ranks between the operations of a decoder that knows nothing of them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from forkwright.kernels.cpu.backend import CpuKernels
from forkwright.kernels.interface import Activation, FeedForward, Kernels, LoraWeights, Routing
from forkwright.kernels.projection import Projection
from forkwright.runtime.parallel.layout import Shard
from forkwright.runtime.parallel.weights import RowParallelProjection

Exchange = Callable[[Tensor], None]
"""A collective, which changes the step's rows in place."""


@dataclass(frozen=True)
class _SummandMatrix:
    matrix: Any


class ShardedKernels:
    """Operations that are not named here act on a share as they do on the whole."""

    def __init__(self, kernels: Kernels[Any, Any, Any], share: Shard) -> None:
        self.before_layers: list[Exchange] = []
        self.add_up: list[Exchange] = []
        self.after_layers: list[Exchange] = []
        self._kernels = kernels
        self._adds_residual = share.heads.start == 0
        self._expert_units = slice(share.expert_units.start, share.expert_units.stop)
        self._last_normed: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernels, name)

    def matrix(self, projection: Projection) -> Any:
        matrix = self._kernels.matrix(projection)
        return _SummandMatrix(matrix) if isinstance(projection, RowParallelProjection) else matrix

    def mixture(
        self, router: Projection, experts: Iterable[FeedForward], routing: Routing, activation: Activation
    ) -> Callable[[Any], Any]:
        """Every rank routes alike and holds a slice of every expert, so the load is always even."""
        own = self._expert_units
        slices = (
            FeedForward(gate.take_outputs(own), up.take_outputs(own), down.take_inputs(own))
            for gate, up, down in experts
        )
        mix = self._kernels.mixture(router, slices, routing, activation)
        return lambda rows: self._exchange(mix(rows), self.add_up)

    def add_adapter(self, updates: Iterable[tuple[Any, LoraWeights]]) -> None:
        self._kernels.add_adapter(
            (matrix.matrix if isinstance(matrix, _SummandMatrix) else matrix, update)
            for matrix, update in updates
        )

    def embed(self, table: Any) -> Any:
        return self._exchange(self._kernels.embed(table), self.before_layers)

    def linear(self, rows: Any, matrix: Any, residual: Any = None) -> Any:
        if not isinstance(matrix, _SummandMatrix):
            return self._kernels.linear(rows, matrix, residual)
        part = self._kernels.linear(rows, matrix.matrix, residual if self._adds_residual else None)
        return self._exchange(part, self.add_up)

    def norm(self, rows: Any, weight: Any, epsilon: float) -> Any:
        self._last_normed = rows
        return self._kernels.norm(rows, weight, epsilon)

    def keep_logit_rows(self, rows: Any) -> Any:
        """Left to `logits`, since other ranks need every row."""
        return rows

    def logits(self, rows: Any, table: Any, soft_cap: float | None = None) -> Any:
        """The next stage wants the rows as they were before the final norm."""
        self._exchange(self._last_normed, self.after_layers)
        return self._kernels.logits(self._kernels.keep_logit_rows(rows), table, soft_cap)

    def _exchange(self, rows: Any, exchanges: list[Exchange]) -> Any:
        for exchange in exchanges:
            if isinstance(self._kernels, CpuKernels):
                self._kernels.visit(rows, exchange)
            else:
                exchange(rows)
        return rows
