"""The attention mixer."""

from dataclasses import dataclass
from typing import Generic

import torch

from forkwright.kernels.interface import Activation, Attention, Matrix, Rows, Vector
from forkwright.runtime.models.layers.loader import Linear, LinearPart, TensorLoader
from forkwright.runtime.models.layers.sublayer import StepRows, Sublayer, SublayerSpec


@dataclass(frozen=True)
class AttentionStyle:
    """How a family's attention differs from Llama's."""

    module: str = "self_attn"
    output: str = "o_proj"
    head_norms: tuple[str, ...] = ()
    """The names of the norms on each query head and each key head."""
    norms_values: bool = False
    """Each value head has a norm too, without weights."""
    input_bias: bool = False
    """Queries, keys and values have biases, whatever the config says."""
    is_fused: bool = False
    """Queries, keys and values are stored as one matrix."""
    is_gated: bool = False
    """In `q_proj`, each head's query is followed by a sigmoid gate for its output."""
    has_sinks: bool = False
    keys_are_values: bool = False
    """There is no `v_proj`: the values are the keys, before their norm and RoPE."""


class AttentionSpec(SublayerSpec, frozen=True):
    name: str
    style: AttentionStyle
    attention: Attention
    hidden_size: int
    kv_heads: int
    head_size: int
    bias: bool
    input_size: int | None = None
    """If its inputs are not as wide as its outputs."""

    @property
    def input_sizes(self) -> dict[str, int]:
        """The outputs of each input projection that the layer has, by letter."""
        queries, keys = self.attention.heads * self.head_size, self.kv_heads * self.head_size
        sizes = {"q": 2 * queries if self.style.is_gated else queries}
        if self.attention.stores:
            sizes |= {"k": keys} if self.style.keys_are_values else {"k": keys, "v": keys}
        return {"qkv": sum(sizes.values())} if self.style.is_fused else sizes

    @property
    def linears(self) -> list[Linear]:
        """The input projections, and then the output projection."""
        hidden, attended = self.hidden_size, self.attention.heads * self.head_size
        inputs = [
            Linear(
                f"{self.name}.{letter}_proj",
                size,
                self.input_size or hidden,
                self.bias or self.style.input_bias,
            )
            for letter, size in self.input_sizes.items()
        ]
        return [*inputs, Linear(f"{self.name}.{self.style.output}", hidden, attended, self.bias)]

    @property
    def writes_cache(self) -> bool:
        return self.attention.stores

    def load(self, loader: TensorLoader[Rows, Matrix, Vector]) -> Sublayer[Rows]:
        return SelfAttention(self, loader)


class SelfAttention(Generic[Rows, Matrix, Vector]):
    def __init__(self, spec: AttentionSpec, loader: TensorLoader[Rows, Matrix, Vector]) -> None:
        self._kernels, self._attention, self._epsilon = loader.kernels, spec.attention, loader.epsilon
        *inputs, output = spec.linears
        queries, *keys_and_values = map(loader.read, inputs)
        self._gate: Matrix | None = None
        if spec.style.is_gated:
            queries, gates = _queries_and_gates(queries, spec.head_size)
            self._gate = loader.matrix(gates)
        self._input = loader.matrix(queries, *keys_and_values * (2 if spec.style.keys_are_values else 1))
        self._head_norms = [loader.kernels.vector(weight) for weight in _head_norms(spec, loader)]
        self._sinks: Vector | None = None
        if spec.style.has_sinks:
            self._sinks = loader.kernels.vector(loader.tensor(f"{spec.name}.sinks", spec.attention.heads))
        self._output = loader.linear(output)
        if not spec.attention.stores:
            # Some checkpoints have these even where they are never used.
            for unused in ("k_proj", "v_proj", "k_norm"):
                loader.skip(f"{spec.name}.{unused}")

    def __call__(self, rows: Rows, step: StepRows[Rows], residual: Rows | None) -> Rows:
        kernels = self._kernels
        attended = kernels.attend(self._queries(rows, step), self._attention, self._sinks)
        if self._gate is not None:
            gates = kernels.linear(step.keep(rows) if self._attention.stores else rows, self._gate)
            attended = kernels.multiply(attended, gates, Activation.SIGMOID)
        return kernels.linear(attended, self._output, residual)

    def _queries(self, rows: Rows, step: StepRows[Rows]) -> Rows:
        kernels, attention, cos_sin = self._kernels, self._attention, step.cos_sin[self._attention.rope]
        projected = kernels.linear(rows, self._input)
        if self._head_norms:
            projected = kernels.norm_heads(projected, self._head_norms, self._epsilon, attention)
        if attention.stores:
            return step.keep(kernels.rotate_and_store(projected, cos_sin, attention))
        return kernels.rotate_and_store(projected, step.keep(cos_sin), attention)


def _queries_and_gates(both: LinearPart, head_size: int) -> tuple[LinearPart, LinearPart]:
    queries, gates = torch.arange(len(both.outputs)).view(-1, 2, head_size).unbind(1)
    return both.take(queries.flatten()), both.take(gates.flatten())


def _head_norms(spec: AttentionSpec, loader: TensorLoader[Rows, Matrix, Vector]) -> list[torch.Tensor]:
    names = spec.style.head_norms if spec.attention.stores else spec.style.head_norms[:1]
    weights = [loader.norm_weight(f"{spec.name}.{name}", spec.head_size) for name in names]
    if spec.style.norms_values and spec.attention.stores:
        weights.append(torch.ones(spec.head_size))
    return weights
