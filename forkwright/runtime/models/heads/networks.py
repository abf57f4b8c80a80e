"""The heads' forward passes. A row has a token, and hidden states that enter as an image's features do."""

from functools import reduce
from typing import Any, NamedTuple, Protocol

import torch
from msgspec import structs

from forkwright.kernels.interface import Activation
from forkwright.kernels.quantization import Weight
from forkwright.runtime.models.architecture import Architecture
from forkwright.runtime.models.layers.block import ResidualBlock
from forkwright.runtime.models.layers.loader import Linear, TensorLoader
from forkwright.runtime.models.layers.sublayer import StepRows

Loader = TensorLoader[Any, Any, Any]


class Network(Protocol):
    def __call__(self) -> Any:
        """The inputs of the LM head for every row. A recurrent head also exports its state."""


class _Recurrent:
    """One decoder layer. Row p has the token at p + 1 and the hidden state at p, and predicts p + 2."""

    def __init__(self, architecture: Architecture, loader: Loader, embeddings: Weight) -> None:
        self._kernels, self._size = loader.kernels, architecture.hidden_size
        self._embeddings = loader.kernels.vocabulary_matrix(embeddings)
        self._ropes = [(loader.kernels.vector(rope.frequencies), rope.scale) for rope in architecture.ropes]
        self._final_norm = loader.norm("norm", self._size)
        loader.kernels.reserve_exports(1, self._size)

    def _step(self) -> StepRows[Any]:
        kernels = self._kernels
        return StepRows(
            kernels.embed(self._embeddings), [kernels.rope_cos_sin(*rope) for rope in self._ropes]
        )

    def _features(self, step: StepRows[Any], level: int) -> Any:
        return self._kernels.with_images(self._kernels.scale(step.embeddings, 0), level)


class MultiTokenPredictor(_Recurrent):
    """Qwen3.5's, and what `scripts/train_head.py` trains. Its normed output stands in for the next state."""

    def __init__(self, architecture: Architecture, loader: Loader, embeddings: Weight) -> None:
        super().__init__(architecture, loader, embeddings)
        size = self._size
        self._embedding_norm = loader.norm("pre_fc_norm_embedding", size)
        self._hidden_norm = loader.norm("pre_fc_norm_hidden", size)
        self._join = loader.linear(Linear("fc", size, 2 * size))
        self._blocks = [ResidualBlock(spec, loader, size, 1) for spec in architecture.blocks]

    def __call__(self) -> Any:
        kernels, step = self._kernels, self._step()
        both = kernels.concatenate(
            self._embedding_norm(step.embeddings), self._hidden_norm(self._features(step, 0))
        )
        hidden = kernels.linear(both, self._join)
        for block in self._blocks:
            hidden = block(hidden, step)
        kernels.export(hidden := self._final_norm(hidden), 0)
        return hidden


class EagleNorms(NamedTuple):
    """The norms that only some EAGLE-3 heads have, by their names in a config."""

    norm_before_residual: bool
    norm_before_fc: bool
    """One over all the model's layers that it reads."""
    fc_norm: bool
    """One for each of them."""
    norm_output: bool


class Eagle3(_Recurrent):
    """A row has either `levels` of the model's layers, or in one more level the head's own last state."""

    def __init__(
        self,
        architecture: Architecture,
        loader: Loader,
        embeddings: Weight,
        levels: int,
        norms: EagleNorms,
    ) -> None:
        super().__init__(architecture, loader, embeddings)
        size, (attention, mlp) = self._size, architecture.blocks
        self._levels, self._norms = levels, norms
        self._fuse = loader.linear(Linear("fc", size, levels * size))
        self._input_norms = [loader.norm("input_norm", levels * size)] if norms.norm_before_fc else []
        if norms.fc_norm:
            weights = [loader.norm_weight(f"fc_norm.{level}", size) for level in range(levels)]
            self._input_norms.append(loader.norm_of(torch.cat(weights), size))
        self._embedding_norm = loader.norm("layers.0.input_layernorm", size)
        self._hidden_norm = loader.norm("layers.0.hidden_norm", size)
        self._attention = structs.replace(attention.sublayer, input_size=2 * size).load(loader)
        self._mlp = ResidualBlock(mlp, loader, size, 1)

    def __call__(self) -> Any:
        kernels, step = self._kernels, self._step()
        layers = reduce(kernels.concatenate, [self._features(step, level) for level in range(self._levels)])
        for norm in self._input_norms:
            layers = norm(layers)
        hidden = kernels.linear(layers, self._fuse, self._features(step, self._levels))
        normed = self._hidden_norm(hidden)
        both = kernels.concatenate(self._embedding_norm(step.embeddings), normed)
        residual = normed if self._norms.norm_before_residual else hidden
        hidden = self._mlp(self._attention(both, step, residual), step)
        output = self._final_norm(hidden)
        kernels.export(output if self._norms.norm_output else hidden, 0)
        return output


class Medusa:
    """One of Medusa's heads. Head k predicts the token at p + 2 + k from the final state at p alone."""

    def __init__(self, loader: Loader, number: int, layers: int, size: int) -> None:
        self._kernels = kernels = loader.kernels
        self._no_embeddings = kernels.vocabulary_matrix(torch.zeros(1, size))
        linears = [Linear(f"{number}.{layer}.linear", size, size, bias=True) for layer in range(layers)]
        self._matrices = [loader.linear(linear) for linear in linears]

    def __call__(self) -> Any:
        kernels = self._kernels
        hidden = kernels.with_images(kernels.embed(self._no_embeddings), 0)
        for matrix in self._matrices:
            inner = kernels.linear(hidden, matrix)
            hidden = kernels.scale(kernels.multiply(inner, inner, Activation.SIGMOID), 1, hidden)
        return hidden
