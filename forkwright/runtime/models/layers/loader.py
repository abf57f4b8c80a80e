"""Reads a text model's tensors by name into a back end, and remembers which matrices LoRA may adapt."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from forkwright.kernels.interface import Kernels, Matrix, Rows, Vector
from forkwright.kernels.projection import Projection
from forkwright.runtime.models.adaptable import MatrixSources
from forkwright.runtime.models.weights import Weights


class Linear(NamedTuple):
    """One of a checkpoint's linear layers. Its name lacks the model's prefix: "layers.0.mlp.up_proj"."""

    name: str
    outputs: int
    inputs: int
    bias: bool = False


@dataclass(frozen=True)
class LinearPart:
    """Some of a linear layer's outputs, with their weights."""

    linear: Linear
    outputs: Tensor
    projection: Projection

    def take(self, chosen: slice | Tensor) -> "LinearPart":
        return LinearPart(self.linear, self.outputs[chosen], self.projection.take_outputs(chosen))

    def split(self, *sizes: int) -> list["LinearPart"]:
        return [self.take(slice(*ends)) for ends in pairwise(accumulate(sizes, initial=0))]


def _sources(parts: Sequence[LinearPart]) -> MatrixSources:
    shapes = {part.linear.name: (part.linear.outputs, part.linear.inputs) for part in parts}
    ends = accumulate((outputs for outputs, _ in shapes.values()), initial=0)
    starts = dict(zip(shapes, ends, strict=False))
    return MatrixSources(
        shapes, torch.cat([starts[part.linear.name] + part.outputs for part in parts]).numpy()
    )


class NormSettings(NamedTuple):
    epsilon: float
    offset: float
    """What is added to a norm's stored weights. Some families store `weight - 1`."""


class TensorLoader(Generic[Rows, Matrix, Vector]):
    def __init__(
        self,
        weights: Weights,
        root: str,
        kernels: Kernels[Rows, Matrix, Vector],
        norms: NormSettings,
        last_layers: tuple[int, ...],
    ) -> None:
        """`root` is the prefix of the text model's tensor names."""
        self._last_layers = tuple(f"layers.{layer}." for layer in last_layers)
        self.kernels = kernels
        self.epsilon, self._norm_offset = norms
        self.adaptable: list[tuple[Matrix, MatrixSources]] = []
        self._weights = weights
        self._root = root
        self._shared_linears: dict[Linear, LinearPart] = {}
        self._shared_tensors: dict[str, Tensor] = {}

    def __contains__(self, name: str) -> bool:
        return f"{self._root}.{name}" in self._weights

    def skip(self, module: str) -> None:
        self._weights.skip(f"{self._root}.{module}.")

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self._weights.take(f"{self._root}.{name}", *shape)

    def shared_tensor(self, name: str, *shape: int) -> Tensor:
        """Like `tensor`, for one that several layers read."""
        if name not in self._shared_tensors:
            self._shared_tensors[name] = self.tensor(name, *shape)
        return self._shared_tensors[name]

    def stack(self, name: str, count: int, outputs: int, inputs: int) -> Iterator[Projection]:
        weights = self._weights.stack(f"{self._root}.{name}", count, outputs, inputs)
        return (Projection(weight, is_sensitive=self._is_sensitive(name)) for weight in weights)

    def projection(self, linear: Linear) -> Projection:
        name, outputs, inputs, bias = linear
        projection = self._weights.projection(f"{self._root}.{name}", outputs, inputs, bias)
        return replace(projection, is_sensitive=self._is_sensitive(name))

    def read(self, linear: Linear) -> LinearPart:
        return LinearPart(linear, torch.arange(linear.outputs), self.projection(linear))

    def read_shared(self, linear: Linear) -> LinearPart:
        """Like `read`, for a linear layer of which several layers take a part."""
        if linear not in self._shared_linears:
            self._shared_linears[linear] = self.read(linear)
        return self._shared_linears[linear]

    def linear(self, linear: Linear) -> Matrix:
        return self.matrix(self.read(linear))

    def matrix(self, *parts: LinearPart) -> Matrix:
        """One matrix whose outputs are those of `parts`, side by side."""
        return self._register(self.kernels.matrix(*(part.projection for part in parts)), parts)

    def exact_matrix(self, *parts: LinearPart) -> Matrix:
        stacked = Projection.stack(*(part.projection for part in parts))
        return self._register(self.kernels.exact_matrix(stacked), parts)

    def gated_matrix(self, gate: LinearPart, up: LinearPart) -> Matrix:
        return self._register(self.kernels.gated_matrix(gate.projection, up.projection), (gate, up))

    def norm_weight(self, module: str, size: int) -> Tensor:
        return self.tensor(f"{module}.weight", size).float() + self._norm_offset

    def norm(self, module: str, size: int) -> Callable[[Rows], Rows]:
        return self.norm_of(self.norm_weight(module, size))

    def norm_of(self, weight: Tensor, group: int | None = None) -> Callable[[Rows], Rows]:
        kernels, vector, epsilon = self.kernels, self.kernels.vector(weight), self.epsilon
        return lambda rows: kernels.norm(rows, vector, epsilon, group)

    def _is_sensitive(self, name: str) -> bool:
        return name.endswith(".v_proj") or name.startswith(self._last_layers)

    def _register(self, matrix: Matrix, parts: Sequence[LinearPart]) -> Matrix:
        self.adaptable.append((matrix, _sources(parts)))
        return matrix
