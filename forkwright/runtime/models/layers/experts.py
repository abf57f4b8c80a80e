"""A layer's routed experts, and the several ways in which checkpoints store them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Generic

import torch
from torch import Tensor

from forkwright.kernels.interface import Activation, Matrix, Rows, Vector
from forkwright.kernels.layer_weights import FeedForward, Routing
from forkwright.kernels.projection import Projection
from forkwright.kernels.quantization import dense, quantize
from forkwright.runtime.models.layers.loader import Linear, TensorLoader
from forkwright.runtime.models.layers.mlp import MlpNames

# One family may have several of these names: as published, as transformers holds it, and from GGUF.
_ROUTERS = (
    "mlp.gate",
    "mlp.router",
    "mixer.gate",
    "feed_forward.gate",
    "router.proj",
    "block_sparse_moe.gate",
    "block_sparse_moe.router",
    "block_sparse_moe.router.layer",
)
_MODULES = ("mlp.experts", "mixer.experts", "feed_forward.experts", "block_sparse_moe.experts", "experts")
_PROJECTIONS = (MlpNames(), MlpNames("w1", "w3", "w2"))
_GRANITE_STACKS = "block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"

AnyLoader = TensorLoader[Any, Any, Any]


@dataclass(frozen=True)
class ExpertsSpec:
    layer: str
    hidden_size: int
    """The width of the router's inputs."""
    width: int
    """The width of an expert's inputs and outputs."""
    count: int
    size: int
    routing: Routing
    activation: Activation
    has_gate: bool = True
    bias: bool = False
    """Whether the router and the experts have biases."""
    is_transposed: bool = False
    """Whether stacked experts are inputs by outputs."""
    is_interleaved: bool = False
    """Whether the outputs of gate and up alternate in stacked experts and biases."""
    choice_bias: str | None = None
    """The name of the tensor for `Routing.bias`."""
    scales: str | float = 1.0
    """The name of the tensor for `Routing.scales`, or one factor for all experts."""

    @property
    def gate_outputs(self) -> slice:
        """Where gate and up are stored together."""
        return slice(0, None, 2) if self.is_interleaved else slice(self.size)

    @property
    def up_outputs(self) -> slice:
        return slice(1, None, 2) if self.is_interleaved else slice(self.size, None)

    @property
    def active_parameters(self) -> int:
        return self.routing.chosen * (2 + self.has_gate) * self.size * self.width


class RoutedExperts(Generic[Rows, Matrix, Vector]):
    def __init__(self, spec: ExpertsSpec, loader: TensorLoader[Rows, Matrix, Vector]) -> None:
        self._kernels = loader.kernels
        routers = [f"{spec.layer}.{name}" for name in _ROUTERS]
        router = next((name for name in routers if f"{name}.weight" in loader), routers[0])
        weights = loader.projection(Linear(router, spec.count, spec.hidden_size, spec.bias))
        self._router = loader.kernels.exact_matrix(weights)
        self._mix = loader.kernels.mixture(
            _read_experts(spec, loader), _routing(spec, loader), spec.activation
        )

    def __call__(self, rows: Rows, router_inputs: Rows) -> Rows:
        return self._mix(rows, self._kernels.linear(router_inputs, self._router))


def _routing(spec: ExpertsSpec, loader: AnyLoader) -> Routing:
    def per_expert(name: str) -> Tensor:
        return loader.tensor(f"{spec.layer}.{name}", spec.count).float()

    routing = replace(spec.routing, bias=per_expert(spec.choice_bias) if spec.choice_bias else None)
    if isinstance(spec.scales, str):
        return replace(routing, scales=per_expert(spec.scales))
    return routing if spec.scales == 1 else replace(routing, scales=torch.full((spec.count,), spec.scales))


def _read_experts(spec: ExpertsSpec, loader: AnyLoader) -> Iterator[FeedForward]:
    """Experts come one at a time, so that a back end can pack and free each before the next is read."""
    first = "gate_up_proj" if spec.has_gate else "up_proj"
    stacks = [*((f"{module}.{first}", f"{module}.down_proj") for module in _MODULES), _GRANITE_STACKS]
    found = next((names for names in stacks if f"{spec.layer}.{names[1]}" in loader), None)
    experts = _stacked(spec, loader, *found) if found else _separate(spec, loader)
    return _with_biases(spec, loader, experts) if spec.bias else experts


def _stacked(spec: ExpertsSpec, loader: AnyLoader, first: str, second: str) -> Iterator[FeedForward]:
    def read(name: str, outputs: int, inputs: int) -> Iterator[Projection]:
        if spec.is_transposed:
            return map(_transposed, loader.stack(f"{spec.layer}.{name}", spec.count, inputs, outputs))
        return loader.stack(f"{spec.layer}.{name}", spec.count, outputs, inputs)

    firsts = read(first, (1 + spec.has_gate) * spec.size, spec.width)
    for up, down in zip(firsts, read(second, spec.width, spec.size), strict=True):
        if spec.has_gate:
            yield FeedForward(up.take_outputs(spec.gate_outputs), up.take_outputs(spec.up_outputs), down)
        else:
            yield FeedForward(None, up, down)


def _transposed(matrix: Projection) -> Projection:
    """Quantization groups run along the inputs, so a quantized matrix has to be quantized anew."""
    weight = dense(matrix.weight).T.contiguous()
    return replace(matrix, weight=weight if isinstance(matrix.weight, Tensor) else quantize(weight, "int8"))


def _separate(spec: ExpertsSpec, loader: AnyLoader) -> Iterator[FeedForward]:
    known = [(f"{spec.layer}.{module}", names) for module in _MODULES for names in _PROJECTIONS]
    module, names = next((each for each in known if f"{each[0]}.0.{each[1].down}.weight" in loader), known[0])

    def read(expert: int, name: str | None, outputs: int, inputs: int) -> Projection:
        return loader.projection(Linear(f"{module}.{expert}.{name}", outputs, inputs))

    for expert in range(spec.count):
        gate = read(expert, names.gate, spec.size, spec.width) if spec.has_gate else None
        up = read(expert, names.up, spec.size, spec.width)
        yield FeedForward(gate, up, read(expert, names.down, spec.width, spec.size))


def _with_biases(
    spec: ExpertsSpec, loader: AnyLoader, experts: Iterator[FeedForward]
) -> Iterator[FeedForward]:
    """The biases are stacked even where the matrices are not."""
    module = f"{spec.layer}.mlp.experts"
    firsts = loader.tensor(f"{module}.gate_up_proj_bias", spec.count, 2 * spec.size)
    seconds = loader.tensor(f"{module}.down_proj_bias", spec.count, spec.width)
    for (gate, up, down), first, second in zip(experts, firsts, seconds, strict=True):
        yield FeedForward(
            gate and replace(gate, bias=first[spec.gate_outputs]),
            replace(up, bias=first[spec.up_outputs]),
            replace(down, bias=second),
        )
