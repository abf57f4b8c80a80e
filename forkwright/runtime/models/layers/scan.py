"""The mixers with a linear recurrence: Gated DeltaNet and Mamba-2."""

from collections.abc import Callable
from typing import Generic

import torch

from forkwright.kernels.interface import Activation, Matrix, Rows, Scan, Vector
from forkwright.kernels.layer_weights import ScanWeights
from forkwright.runtime.models.layers.loader import Linear, TensorLoader
from forkwright.runtime.models.layers.sublayer import StepRows, Sublayer, SublayerSpec


class ScanSpec(SublayerSpec, frozen=True):
    """Gated DeltaNet if its scan has the delta rule, and otherwise Mamba-2."""

    name: str
    scan: Scan
    hidden_size: int
    taps: int
    activation: Activation
    """The convolution's."""
    bias: bool = False
    convolution_bias: bool = False

    @property
    def keys_size(self) -> int:
        return self.scan.key_heads * self.scan.key_size

    @property
    def values_size(self) -> int:
        return self.scan.value_heads * self.scan.value_size

    @property
    def channels(self) -> int:
        """The convolution runs over queries, keys and values."""
        return 2 * self.keys_size + self.values_size

    @property
    def linears(self) -> list[Linear]:
        """The input projections, and then the output projection."""
        heads, hidden = self.scan.value_heads, self.hidden_size
        sizes = {"in_proj": self.values_size + self.channels + heads}
        if self.scan.is_delta_rule:
            sizes = {"in_proj_z": self.values_size, "in_proj_qkv": self.channels}
            sizes |= {"in_proj_a": heads, "in_proj_b": heads}
        inputs = [Linear(f"{self.name}.{name}", size, hidden, self.bias) for name, size in sizes.items()]
        return [*inputs, Linear(f"{self.name}.out_proj", hidden, self.values_size, self.bias)]

    @property
    def writes_cache(self) -> bool:
        return True

    def load(self, loader: TensorLoader[Rows, Matrix, Vector]) -> Sublayer[Rows]:
        return ScanMixer(self, loader)


class ScanMixer(Generic[Rows, Matrix, Vector]):
    def __init__(self, spec: ScanSpec, loader: TensorLoader[Rows, Matrix, Vector]) -> None:
        self._kernels, self._is_delta_rule = loader.kernels, spec.scan.is_delta_rule
        *inputs, output = spec.linears
        parts = [loader.read(linear) for linear in inputs]
        if not self._is_delta_rule:
            parts = parts[0].split(spec.values_size, spec.channels, spec.scan.value_heads)
        output_gate, channels, *scan_gates = parts
        self._input = loader.matrix(channels.take(_channel_order(spec)))
        self._scan_gates = loader.exact_matrix(*scan_gates)
        self._convolve = _load_convolution(spec, loader)
        self._scan = _load_scan(spec, loader)
        self._output_gate = loader.matrix(output_gate)
        self._norm = _load_norm(spec, loader)
        self._output = loader.linear(output)

    def __call__(self, rows: Rows, step: StepRows[Rows], residual: Rows | None) -> Rows:
        kernels = self._kernels
        convolved = self._convolve(kernels.linear(rows, self._input))
        scanned = step.keep(self._scan(convolved, kernels.linear(rows, self._scan_gates)))
        gates = kernels.linear(step.keep(rows), self._output_gate)
        if self._is_delta_rule:
            gated = kernels.multiply(self._norm(scanned), gates, Activation.SILU)
        else:
            gated = self._norm(kernels.multiply(scanned, gates, Activation.SILU))
        return kernels.linear(gated, self._output, residual)


def _channel_order(spec: ScanSpec) -> slice | torch.Tensor:
    """The scan takes queries, keys and values. Mamba-2 stores them the other way round, as x, B and C."""
    if spec.scan.is_delta_rule:
        return slice(None)
    sizes = [spec.values_size, spec.keys_size, spec.keys_size]
    return torch.cat(torch.split(torch.arange(spec.channels), sizes)[::-1])


def _load_convolution(spec: ScanSpec, loader: TensorLoader[Rows, Matrix, Vector]) -> Callable[[Rows], Rows]:
    name, order = f"{spec.name}.conv1d", _channel_order(spec)
    weight = loader.tensor(f"{name}.weight", spec.channels, 1, spec.taps)[order, 0]
    bias = loader.tensor(f"{name}.bias", spec.channels)[order] if spec.convolution_bias else None
    return loader.kernels.convolution(weight, bias, spec.activation)


def _load_scan(spec: ScanSpec, loader: TensorLoader[Rows, Matrix, Vector]) -> Callable[[Rows, Rows], Rows]:
    def per_head(name: str) -> torch.Tensor:
        return loader.tensor(f"{spec.name}.{name}", spec.scan.value_heads).float()

    skips = torch.zeros(spec.scan.value_heads) if spec.scan.is_delta_rule else per_head("D")
    return loader.kernels.scan(spec.scan, ScanWeights(per_head("A_log").exp(), per_head("dt_bias"), skips))


def _load_norm(spec: ScanSpec, loader: TensorLoader[Rows, Matrix, Vector]) -> Callable[[Rows], Rows]:
    """Gated DeltaNet normalizes each value head, and Mamba-2 each key head's group. Neither has an offset."""
    name, scan = f"{spec.name}.norm.weight", spec.scan
    if scan.is_delta_rule:
        return loader.norm_of(loader.tensor(name, scan.value_size).repeat(scan.value_heads), scan.value_size)
    return loader.norm_of(loader.tensor(name, spec.values_size), scan.group * scan.value_size)
