"""The half of the CPU back end that loads weights. What it packs is plain data, which a file can hold."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from forkwright.kernels.cpu.layouts import BLOCK
from forkwright.kernels.cpu.matmul import Matrix, PackedMatrix
from forkwright.kernels.cpu.memory import PaddedVector, Pointer, round_up
from forkwright.kernels.cpu.mixture import PackedMixture
from forkwright.kernels.cpu.recurrent import PackedConvolution, PackedScan
from forkwright.kernels.cpu.scan import STRIP, strip_count
from forkwright.kernels.cpu.states import CpuStatePool
from forkwright.kernels.interface import Activation, Scan

if TYPE_CHECKING:
    from torch import Tensor

    from forkwright.kernels.cpu.weights import WeightPacker
    from forkwright.kernels.layer_weights import FeedForward, Routing, ScanWeights
    from forkwright.kernels.projection import Projection
    from forkwright.kernels.quantization import Weight


class CpuLoader:
    run_mixture: Callable[..., Any]
    run_convolution: Callable[..., Any]
    run_scan: Callable[..., Any]
    """A subclass's operations, whose first argument is the packed layer."""

    def __init__(self, quantize: str | None) -> None:
        self._quantize = quantize
        self.state_pool = CpuStatePool()

    @cached_property
    def _weights(self) -> WeightPacker:
        from forkwright.kernels.cpu.weights import WeightPacker  # Only packing needs torch.

        return WeightPacker(self._quantize)

    def vector(self, values: Tensor) -> PaddedVector:
        return self._weights.vector(values)

    def matrix(self, *parts: Projection) -> Matrix:
        return self._weights.matrix(*parts)

    def exact_matrix(self, projection: Projection) -> PackedMatrix:
        return self._weights.exact_matrix(projection)

    def gated_matrix(self, gate: Projection, up: Projection) -> PackedMatrix:
        return self._weights.gated_matrix(gate, up)

    def vocabulary_matrix(self, weight: Weight) -> PackedMatrix:
        return self._weights.vocabulary_matrix(weight)

    def mixture(
        self, experts: Iterable[FeedForward], routing: Routing, activation: Activation
    ) -> Callable[[Any, Any], Any]:
        plain = self._weights.plain_matrix
        networks = [
            (self.gated_matrix(gate, up) if gate else plain(up), plain(down)) for gate, up, down in experts
        ]
        bias, scales = self._optional(routing.bias), self._optional(routing.scales)
        packed = PackedMixture(
            networks, activation, routing.chosen, routing.normalizes, routing.is_sigmoid, bias, scales
        )
        return partial(self.run_mixture, packed)

    def convolution(
        self, weight: Tensor, bias: Tensor | None, activation: Activation
    ) -> Callable[[Any], Any]:
        channels, taps = weight.shape
        offset = self.state_pool.add_layer((taps - 1) * round_up(channels, BLOCK))
        weights = self._weights.grid(weight.T)
        packed = PackedConvolution(channels, taps, weights, self._optional(bias), activation, offset)
        return partial(self.run_convolution, packed)

    def scan(self, shape: Scan, weights: ScanWeights) -> Callable[[Any, Any], Any]:
        offset = self.state_pool.add_layer(strip_count(shape) * shape.key_size * STRIP)
        decay_rates, step_bias, skips = (self.vector(each).start for each in weights)
        return partial(self.run_scan, PackedScan(shape, decay_rates, step_bias, skips, offset))

    def _optional(self, values: Tensor | None) -> Pointer | None:
        return None if values is None else self.vector(values).start
