"""LFM2's mixer: a short convolution between two gates."""

from typing import Generic

from forkwright.kernels.interface import Activation, Matrix, Rows, Vector
from forkwright.runtime.models.layers.loader import Linear, TensorLoader
from forkwright.runtime.models.layers.sublayer import StepRows, Sublayer, SublayerSpec


class ShortConvolutionSpec(SublayerSpec, frozen=True):
    name: str
    hidden_size: int
    channels: int
    taps: int
    bias: bool

    @property
    def linears(self) -> list[Linear]:
        return [
            Linear(f"{self.name}.in_proj", 3 * self.channels, self.hidden_size, self.bias),
            Linear(f"{self.name}.out_proj", self.hidden_size, self.channels, self.bias),
        ]

    @property
    def writes_cache(self) -> bool:
        return True

    def load(self, loader: TensorLoader[Rows, Matrix, Vector]) -> Sublayer[Rows]:
        return ShortConvolution(self, loader)


class ShortConvolution(Generic[Rows, Matrix, Vector]):
    def __init__(self, spec: ShortConvolutionSpec, loader: TensorLoader[Rows, Matrix, Vector]) -> None:
        self._kernels = loader.kernels
        inputs, output = spec.linears
        input_gate, output_gate, values = loader.read(inputs).split(*[spec.channels] * 3)
        self._input = loader.gated_matrix(input_gate, values)
        weight = loader.tensor(f"{spec.name}.conv.weight", spec.channels, 1, spec.taps)[:, 0]
        bias = loader.tensor(f"{spec.name}.conv.bias", spec.channels) if spec.bias else None
        self._convolve = loader.kernels.convolution(weight, bias, Activation.IDENTITY)
        self._output_gate = loader.matrix(output_gate)
        self._output = loader.linear(output)

    def __call__(self, rows: Rows, step: StepRows[Rows], residual: Rows | None) -> Rows:
        kernels = self._kernels
        convolved = step.keep(self._convolve(kernels.gated(rows, self._input, Activation.IDENTITY)))
        gates = kernels.linear(step.keep(rows), self._output_gate)
        return kernels.linear(kernels.multiply(convolved, gates, Activation.IDENTITY), self._output, residual)
