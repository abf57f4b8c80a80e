"""The dense feed-forward."""

from typing import Generic, NamedTuple

from forkwright.kernels.interface import Activation, Matrix, Rows, Vector
from forkwright.runtime.models.layers.loader import Linear, TensorLoader
from forkwright.runtime.models.layers.sublayer import StepRows, Sublayer, SublayerSpec


class MlpNames(NamedTuple):
    gate: str | None = "gate_proj"
    """If it is the same as `up`, one matrix has both, the gate first. If it is None, `up` gates itself."""
    up: str = "up_proj"
    down: str = "down_proj"


class MlpSpec(SublayerSpec, frozen=True):
    name: str
    names: MlpNames
    hidden_size: int
    size: int
    activation: Activation
    bias: bool = False

    @property
    def linears(self) -> list[Linear]:
        """The input projections, and then the down projection."""
        gate, up, down = self.names
        sizes = {up: 2 * self.size} if gate == up else {name: self.size for name in (gate, up) if name}
        inputs = [
            Linear(f"{self.name}.{name}", size, self.hidden_size, self.bias) for name, size in sizes.items()
        ]
        return [*inputs, Linear(f"{self.name}.{down}", self.hidden_size, self.size, self.bias)]

    def load(self, loader: TensorLoader[Rows, Matrix, Vector]) -> Sublayer[Rows]:
        return Mlp(self, loader)


class Mlp(Generic[Rows, Matrix, Vector]):
    def __init__(self, spec: MlpSpec, loader: TensorLoader[Rows, Matrix, Vector]) -> None:
        self._kernels, self._activation, self._has_gate = (
            loader.kernels,
            spec.activation,
            bool(spec.names.gate),
        )
        *inputs, down = spec.linears
        parts = [loader.read(linear) for linear in inputs]
        if spec.names.gate == spec.names.up:
            parts = parts[0].split(spec.size, spec.size)
        self._input = loader.gated_matrix(*parts) if self._has_gate else loader.matrix(*parts)
        self._down = loader.linear(down)

    def __call__(self, rows: Rows, step: StepRows[Rows], residual: Rows | None) -> Rows:
        return self._kernels.linear(self._inner(rows), self._down, residual)

    def _inner(self, rows: Rows) -> Rows:
        if self._has_gate:
            return self._kernels.gated(rows, self._input, self._activation)
        up = self._kernels.linear(rows, self._input)
        return self._kernels.multiply(up, up, self._activation)
