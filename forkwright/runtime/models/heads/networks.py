"""The heads' forward passes. A row has a token, and hidden states that enter as an image's features do."""

from typing import Any, Protocol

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


class Eagle3(_Recurrent):
    """A row has either `levels` of the model's layers, or in one more level the head's own last state."""

    def __init__(
        self,
        architecture: Architecture,
        loader: Loader,
        embeddings: Weight,
        levels: int,
        norms_residual: bool,
    ) -> None:
        super().__init__(architecture, loader, embeddings)
        size, (attention, mlp) = self._size, architecture.blocks
        fuse = loader.projection(Linear("fc", size, levels * size))
        self._fuse = [
            loader.kernels.matrix(fuse.take_inputs(slice(at, at + size)))
            for at in range(0, levels * size, size)
        ]
        self._embedding_norm = loader.norm("layers.0.input_layernorm", size)
        self._hidden_norm = loader.norm("layers.0.hidden_norm", size)
        self._norms_residual = norms_residual
        self._attention = structs.replace(attention.sublayer, input_size=2 * size).load(loader)
        self._mlp = ResidualBlock(mlp, loader, size, 1)

    def __call__(self) -> Any:
        kernels, step = self._kernels, self._step()
        hidden = self._features(step, len(self._fuse))
        for level, matrix in enumerate(self._fuse):
            hidden = kernels.linear(self._features(step, level), matrix, hidden)
        normed = self._hidden_norm(hidden)
        both = kernels.concatenate(self._embedding_norm(step.embeddings), normed)
        hidden = self._mlp(self._attention(both, step, normed if self._norms_residual else hidden), step)
        kernels.export(hidden, 0)
        return self._final_norm(hidden)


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
