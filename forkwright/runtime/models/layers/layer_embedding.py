"""Gemma 4's per-layer embeddings: each layer looks the token up again, in a narrow table of its own."""

import math
from typing import Generic

from forkwright.kernels.interface import Activation, Matrix, Rows, Vector
from forkwright.runtime.models.layers.loader import Linear, TensorLoader
from forkwright.runtime.models.layers.sublayer import StepRows, Sublayer, SublayerSpec


class LayerEmbeddingSpec(SublayerSpec, frozen=True):
    layer: int
    layer_count: int
    vocabulary_size: int
    hidden_size: int
    size: int
    activation: Activation

    @property
    def linears(self) -> list[Linear]:
        """The projection of the main embeddings, which all layers share, and then the layer's own."""
        return [
            Linear("per_layer_model_projection", self.layer_count * self.size, self.hidden_size),
            Linear(f"layers.{self.layer}.per_layer_input_gate", self.size, self.hidden_size),
            Linear(f"layers.{self.layer}.per_layer_projection", self.hidden_size, self.size),
        ]

    @property
    def active_parameters(self) -> int:
        return 3 * self.size * self.hidden_size

    def load(self, loader: TensorLoader[Rows, Matrix, Vector]) -> Sublayer[Rows]:
        return LayerEmbedding(self, loader)


class LayerEmbedding(Generic[Rows, Matrix, Vector]):
    """The layer's input is `(norm(projected / sqrt(hidden_size)) + looked_up * sqrt(size)) / sqrt(2)`."""

    def __init__(self, spec: LayerEmbeddingSpec, loader: TensorLoader[Rows, Matrix, Vector]) -> None:
        self._kernels, self._activation = loader.kernels, spec.activation
        projection, gate, output = spec.linears
        own = slice(spec.layer * spec.size, (spec.layer + 1) * spec.size)
        tables = loader.read_shared(
            Linear("embed_tokens_per_layer", spec.vocabulary_size, projection.outputs)
        )
        self._table = loader.kernels.vocabulary_matrix(tables.projection.take_inputs(own).weight)
        self._table_scale = math.sqrt(spec.size / 2)
        self._projection = loader.matrix(loader.read_shared(projection).take(own))
        norm = loader.shared_tensor("per_layer_projection_norm.weight", spec.size)
        self._norm = loader.kernels.vector(norm.float() / math.sqrt(2))
        # Scaling a norm's input is the same as scaling its epsilon by the inverse square.
        self._epsilon = loader.epsilon * spec.hidden_size
        self._gate, self._output = loader.linear(gate), loader.linear(output)

    def __call__(self, rows: Rows, step: StepRows[Rows], residual: Rows | None) -> Rows:
        kernels = self._kernels
        projected = kernels.linear(step.keep(step.embeddings), self._projection)
        looked_up = step.keep(kernels.embed(self._table))
        inputs = kernels.scale(
            looked_up, self._table_scale, kernels.norm(projected, self._norm, self._epsilon)
        )
        gated = kernels.multiply(inputs, kernels.linear(rows, self._gate), self._activation)
        return kernels.linear(gated, self._output, residual)
