"""The operations that a kernel back end provides to the decoder.

Each back end chooses its own types for activations (`Rows`, one row for each token of the step) and weights.
It may run an operation at once or record it for replay, so the decoder never inspects those values.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Protocol, TypeVar

from torch import Tensor

from forkwright.kernels.projection import Projection
from forkwright.kernels.quantization import Weight
from forkwright.protocol.step import Runner

Rows = TypeVar("Rows")
Matrix = TypeVar("Matrix")
Vector = TypeVar("Vector")


class Activation(IntEnum):
    SILU = 1
    GELU_TANH = 2


@dataclass(frozen=True)
class CacheShape:
    """The dimensions of one token's keys, and of its values, in the KV cache."""

    layers: int
    kv_heads: int
    head_size: int


@dataclass(frozen=True)
class Attention:
    """One layer's attention. Consecutive query heads share a KV head."""

    layer: int
    heads: int
    scale: float
    window: int | None = None
    """The sliding window: how many positions a query attends to, its own included."""
    soft_cap: float | None = None
    rope: int = 0
    """An index into `Architecture.ropes`, since layers may differ in their RoPE parameters."""


class FeedForward(NamedTuple):
    """`down(activation(gate(rows)) * up(rows))`."""

    gate: Projection
    up: Projection
    down: Projection


@dataclass(frozen=True)
class Routing:
    """Top-k routing: each row goes to its `chosen` highest-scoring experts, weighted by softmax."""

    chosen: int
    normalizes: bool
    """Whether the chosen experts' weights are renormalized to sum to one."""


class LoraWeights(NamedTuple):
    """One matrix's LoRA weights: `down` is A, and `up` is B with the adapter's scale multiplied in.

    The adapted matrix is `W + up @ down`. For a gated matrix, `up` has the gate's outputs first.
    """

    down: Tensor
    up: Tensor


class Kernels(Protocol[Rows, Matrix, Vector]):
    page_bytes: int
    """The memory that one KV page takes, over all layers."""

    def vector(self, values: Tensor) -> Vector:
        """Copy a norm's weights or RoPE's frequencies into the back end's format."""

    def matrix(self, projection: Projection) -> Matrix:
        """Copy a projection into the back end's format, for `linear`."""

    def gated_matrix(self, gate: Projection, up: Projection) -> Matrix:
        """Copy an MLP's gate and up projections into one fused matrix, for `gated`."""

    def vocabulary_matrix(self, weight: Weight) -> Matrix:
        """Copy an embedding table or an LM head, for `embed`, `logits` or both."""

    def mixture(
        self, router: Projection, experts: Iterable[FeedForward], routing: Routing, activation: Activation
    ) -> Callable[[Rows], Rows]:
        """Copy a mixture of experts' weights, and return the operation that computes it."""

    def add_adapter(self, loras: Iterable[tuple[Matrix, LoraWeights]]) -> None:
        """Load a LoRA adapter, at start-up or between steps. `Chunk.adapter` numbers them from 1."""

    def embed(self, table: Matrix) -> Rows:
        """Look up the embeddings of the step's tokens."""

    def rope_cos_sin(self, frequencies: Vector, scale: float) -> Rows:
        """The cosines, then the sines, of each row's position times `frequencies`, all times `scale`."""

    def norm(self, rows: Rows, weight: Vector, epsilon: float) -> Rows:
        """RMSNorm."""

    def norm_heads(
        self, projected: Rows, weights: tuple[Vector, Vector], epsilon: float, attention: Attention
    ) -> Rows:
        """RMSNorm of each query head and each key head, before `rotate_and_store`. It may work in place."""

    def scale(self, rows: Rows, factor: float, residual: Rows | None = None) -> Rows:
        """Multiply `rows`, and add `residual`."""

    def linear(self, rows: Rows, matrix: Matrix, residual: Rows | None = None) -> Rows:
        """Project `rows`, and add `residual`."""

    def gated(self, rows: Rows, matrix: Matrix, activation: Activation) -> Rows:
        """`activation(gate(rows)) * up(rows)`."""

    def rotate_and_store(self, projected: Rows, cos_sin: Rows, attention: Attention) -> Rows:
        """Apply RoPE to a fused QKV projection, write the keys and values to the cache, return the queries.

        RoPE rotates only the first dimensions of each head, as many as `cos_sin` has columns.
        """

    def attend(self, queries: Rows, attention: Attention) -> Rows:
        """Causal attention over each row's pages."""

    def keep_logit_rows(self, rows: Rows) -> Rows:
        """Drop the rows that need no logits. A back end may defer this until just before `head`."""

    def logits(self, rows: Rows, table: Matrix, soft_cap: float | None = None) -> Rows:
        """Compute the logits. A back end may skip those that cannot affect a `LogitsRequest`'s result."""

    def runner(self, body: Callable[[], Rows], head: Callable[[Rows], Rows], page_count: int) -> Runner:
        """Allocate the KV pool, and return a runner that computes each step's logits as `head(body())`.

        The two are separate so that a back end can capture `body` in a CUDA graph, and run `head` outside it.
        """

    def page_memory(self) -> Tensor:
        """A writable view of the KV pool, as bytes, with one row for each page."""
