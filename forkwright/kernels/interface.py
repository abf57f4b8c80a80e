"""What a decoder may ask of a back end.

A back end chooses its own types for activations (`Rows`, one for each token of the step) and for weights.
It may run each operation at once or record it, so a decoder never looks inside them.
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
    """What the KV pool holds for each token."""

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
    """How many positions a query sees, its own included."""
    soft_cap: float | None = None
    rope: int = 0
    """Which of the model's rotations it takes."""


class FeedForward(NamedTuple):
    """`down(activation(gate(rows)) * up(rows))`."""

    gate: Projection
    up: Projection
    down: Projection


@dataclass(frozen=True)
class Routing:
    """A row takes the `chosen` experts that score highest, each weighted by the softmax of the scores."""

    chosen: int
    normalizes: bool
    """Whether that softmax is over the chosen alone."""


class LoraWeights(NamedTuple):
    """An adapter adds `up @ down` to a matrix. For a gated one, `up` has the gate's outputs first."""

    down: Tensor
    up: Tensor


class Kernels(Protocol[Rows, Matrix, Vector]):
    page_bytes: int
    """The memory that one KV page takes, over all layers."""

    def vector(self, values: Tensor) -> Vector:
        """Keep a copy of `values`."""

    def matrix(self, projection: Projection) -> Matrix:
        """Keep a copy of a projection, for `linear`."""

    def gated_matrix(self, gate: Projection, up: Projection) -> Matrix:
        """Keep a copy of two projections, for `gated`."""

    def vocabulary_matrix(self, weight: Weight) -> Matrix:
        """Keep a copy of a table with one line for each token, for `embed`, `logits` or both."""

    def mixture(
        self, router: Projection, experts: Iterable[FeedForward], routing: Routing, activation: Activation
    ) -> Callable[[Rows], Rows]:
        """Keep a copy of a mixture of experts, and return the operation that computes it."""

    def add_adapter(self, updates: Iterable[tuple[Matrix, LoraWeights]]) -> None:
        """Adapters are numbered from 1, as chunks name them. One may be added between a runner's steps."""

    def embed(self, table: Matrix) -> Rows:
        """Look up the step's tokens."""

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
        """Given queries, keys and values side by side: apply RoPE, write the pages, return the queries.

        Only as many of a head's first dimensions turn as `cos_sin` is wide.
        """

    def attend(self, queries: Rows, attention: Attention) -> Rows:
        """Causal attention over each row's pages."""

    def keep_logit_rows(self, rows: Rows) -> Rows:
        """Drop the rows that need no logits. A back end may defer this until just before `head`."""

    def logits(self, rows: Rows, table: Matrix, soft_cap: float | None = None) -> Rows:
        """Score the vocabulary. A back end may leave out scores that no question can depend on."""

    def runner(self, body: Callable[[], Rows], head: Callable[[Rows], Rows], page_count: int) -> Runner:
        """Allocate the KV pool, and return a runner that computes each step's logits as `head(body())`.

        The two are separate so that a back end can capture `body` in a CUDA graph, and run `head` outside it.
        """

    def page_memory(self) -> Tensor:
        """The runner's pool itself, as pages by bytes."""
