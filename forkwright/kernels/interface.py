"""The operations that a kernel back end provides to the decoder.

Each back end chooses its own types for activations (`Rows`, one row for each token of the step) and weights.
It may run an operation at once or record it for replay, so the decoder never inspects those values.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar

from forkwright.protocol.step import CacheKind, Pools, Runner

if TYPE_CHECKING:  # A warm start on the CPU does without torch.
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor

    from forkwright.kernels.layer_weights import FeedForward, LoraWeights, Routing, ScanWeights
    from forkwright.kernels.projection import Projection
    from forkwright.kernels.quantization import Weight

Rows = TypeVar("Rows")
Matrix = TypeVar("Matrix")
Vector = TypeVar("Vector")

ABSENT_PAGE = 0
"""For `attend_part`, the page that stands for all that other ranks hold. It may be written, but not read."""

SWIGLU_LIMIT = 7.0
SWIGLU_SLOPE = 1.702
L2_NORM_EPSILON = 1e-6


class Activation(IntEnum):
    IDENTITY = 0
    SILU = 1
    GELU_TANH = 2
    SIGMOID = 3
    RELU = 4
    CLAMPED_SWIGLU = 5
    """gpt-oss's, for `gated` only: `g * sigmoid(SWIGLU_SLOPE * g) * (u + 1)`.

    The gate `g` is first clamped from above by `SWIGLU_LIMIT`, and `u` from both sides.
    """


@dataclass(frozen=True)
class CacheShape:
    """The dimensions of one token's keys, and of its values, in a cache group."""

    layers: int
    kv_heads: int
    head_size: int


NO_LAYERS = CacheShape(0, 1, 2)


class KvGroups(NamedTuple):
    """The cache groups that hold keys and values, indexed by `CacheKind`."""

    full: CacheShape
    window: CacheShape = NO_LAYERS


class QueryScaling(NamedTuple):
    """Llama 4's and Ministral's: a query is multiplied by `1 + beta * log(1 + position // interval)`."""

    beta: float
    interval: int


@dataclass(frozen=True)
class Attention:
    """One layer's attention. Consecutive query heads share a KV head."""

    layer: int
    """Where its keys and values are, among the layers of its cache group."""
    heads: int
    scale: float
    window: int | None = None
    """The sliding window: how many positions a query attends to, its own included."""
    soft_cap: float | None = None
    rope: int = 0
    """An index into `Architecture.ropes`, since layers may differ in their RoPE parameters."""
    kind: CacheKind = CacheKind.FULL
    stores: bool = True
    """False for a layer that projects only queries, and reads an earlier layer's keys and values."""
    query_scaling: QueryScaling | None = None
    sees_whole_images: bool = False
    """Whether an image's rows attend to its later rows too, as in Gemma."""


@dataclass(frozen=True)
class Scan:
    """A linear recurrence: Mamba-2's, or Gated DeltaNet's. Consecutive value heads share a key head.

    A row holds queries, keys and values, which Mamba-2 calls C, B and x. Its gates hold `a` for each value
    head and then, under the delta rule, `b`. Each value head has a state `S`, of keys by values:

        step = clamp(softplus(a + step_bias), step_limits)
        S = S * exp(-decay_rate * step)
        S = S + outer(k, step * v)                     in Mamba-2
        S = S + outer(k, sigmoid(b) * (v - k @ S))     under the delta rule
        output = q @ S + skip * v

    Under the delta rule, `q` and `k` are first scaled to unit length, and `q` by `key_size ** -0.5` too.
    """

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    is_delta_rule: bool
    step_limits: tuple[float, float] = (0.0, math.inf)

    @property
    def group(self) -> int:
        return self.value_heads // self.key_heads


class Kernels(Protocol[Rows, Matrix, Vector]):
    @property
    def page_bytes(self) -> Pools[int]:
        """The memory that a page takes in each pool. Each `convolution` and `scan` adds to a state's."""

    def vector(self, values: Tensor) -> Vector:
        """Copy a norm's weights or RoPE's frequencies into the back end's format."""

    def matrix(self, *parts: Projection) -> Matrix:
        """Copy projections into the back end's format, for `linear`, with their outputs side by side."""

    def exact_matrix(self, projection: Projection) -> Matrix:
        """Like `matrix`, but never quantized: for small ones that errors would hurt, such as a router."""

    def gated_matrix(self, gate: Projection, up: Projection) -> Matrix:
        """Copy an MLP's gate and up projections into one fused matrix, for `gated`."""

    def vocabulary_matrix(self, weight: Weight) -> Matrix:
        """Copy an embedding table or an LM head, for `embed`, `logits` or both."""

    def mixture(
        self, experts: Iterable[FeedForward], routing: Routing, activation: Activation
    ) -> Callable[[Rows, Rows], Rows]:
        """Copy a mixture of experts' weights. Returns the operation, on rows and their router's scores."""

    def convolution(
        self, weight: Tensor, bias: Tensor | None, activation: Activation
    ) -> Callable[[Rows], Rows]:
        """Copy a causal, depthwise convolution's weights, as channels by taps, and return the operation.

        Its state is the inputs before the current one. Like `scan`, it needs all of a step's rows.
        """

    def scan(self, shape: Scan, weights: ScanWeights) -> Callable[[Rows, Rows], Rows]:
        """Copy a recurrence's weights, and return the operation, on rows and their gates.

        It goes through each chunk in order, from `Chunk.state`, and writes `Chunk.saves`, in float32.
        """

    def reserve_images(self, levels: int, width: int) -> None:
        """Make room for the features of a step's images, in a model that reads any."""

    def reserve_exports(self, count: int, width: int) -> None:
        """Make room for this many hidden states of each row, which a draft head reads."""

    def add_adapter(self, loras: Iterable[tuple[Matrix, LoraWeights]]) -> None:
        """Load a LoRA adapter, at start-up or between steps. `Chunk.adapter` numbers them from 1."""

    def embed(self, table: Matrix) -> Rows:
        """Look up the embeddings of the step's tokens."""

    def with_images(self, rows: Rows, level: int) -> Rows:
        """Apply one level of `ImageRows.features`. It may work in place."""

    def export(self, rows: Rows, index: int) -> None:
        """Keep a copy of all of the step's rows until the next step."""

    def exported(self, rows: Sequence[int]) -> NDArray[np.float32]:
        """After a step: what it exported for these rows of its plan, side by side."""

    def concatenate(self, first: Rows, second: Rows) -> Rows:
        """Each row of `first`, followed by that of `second`."""

    def rope_cos_sin(self, frequencies: Vector, scale: float, axes: Vector | None = None) -> Rows:
        """The cosines, then the sines, of each row's position times `frequencies`, all times `scale`.

        With `axes`, each frequency takes that one of the row's `Chunk.rope_rows` instead.
        """

    def norm(self, rows: Rows, weight: Vector, epsilon: float, group: int | None = None) -> Rows:
        """RMSNorm of whole rows, or of each `group` columns. `weight` is as wide as a row."""

    def norm_heads(
        self, projected: Rows, weights: Sequence[Vector], epsilon: float, attention: Attention
    ) -> Rows:
        """RMSNorm of each head, before `rotate_and_store`. It may work in place.

        `weights` are the queries', the keys' and the values'. Heads that have none are left as they are.
        """

    def scale(self, rows: Rows, factor: float, residual: Rows | None = None) -> Rows:
        """Multiply `rows`, and add `residual`."""

    def multiply(self, rows: Rows, gates: Rows, activation: Activation) -> Rows:
        """`activation(gates) * rows`. The gates are as wide as the rows, or have one column."""

    def linear(self, rows: Rows, matrix: Matrix, residual: Rows | None = None) -> Rows:
        """Project `rows`, and add `residual`."""

    def gated(self, rows: Rows, matrix: Matrix, activation: Activation) -> Rows:
        """`activation(gate(rows)) * up(rows)`."""

    def rotate_and_store(self, projected: Rows, cos_sin: Rows, attention: Attention) -> Rows:
        """Apply RoPE to a fused QKV projection, write the keys and values to the cache, return the queries.

        RoPE rotates only the first dimensions of each head, as many as `cos_sin` has columns.
        """

    def attend(self, queries: Rows, attention: Attention, sinks: Vector | None = None) -> Rows:
        """Causal attention over each row's pages. A head's sink is one more score, which has no value."""

    def attend_part(self, queries: Rows, attention: Attention, sinks: Vector | None) -> tuple[Rows, Rows]:
        """As `attend`, but without `ABSENT_PAGE`. It also returns each head's log-sum-exp, in base two.

        A row that sees nothing gets zeros, and a very low but finite log-sum-exp.
        """

    def keep_logit_rows(self, rows: Rows) -> Rows:
        """Drop the rows that need no logits. A back end may defer this until just before `head`."""

    def logits(self, rows: Rows, table: Matrix, soft_cap: float | None = None) -> Rows:
        """Compute the logits. A back end may skip those that cannot affect a `LogitsRequest`'s result."""

    def runner(self, body: Callable[[], Rows], head: Callable[[Rows], Rows], pages: Pools[int]) -> Runner:
        """Allocate the pools, and return a runner that computes each step's logits as `head(body())`.

        The two are separate so that a back end can capture `body` in a CUDA graph, and run `head` outside it.
        """

    def page_memory(self) -> Pools[Tensor] | Pools[NDArray[np.uint8]]:
        """A writable view of each pool, as bytes, with one row for each page.

        A pool may have no pages or, in a pipeline stage without such layers, pages of no bytes.
        """
