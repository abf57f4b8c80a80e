"""The Triton back end, for a GPU, or for the CPU under Triton's interpreter."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forkwright.kernels.interface import Activation, Attention, KvGroups, Scan
from forkwright.kernels.layer_weights import FeedForward, LoraWeights, Routing, ScanWeights
from forkwright.kernels.projection import Projection
from forkwright.kernels.quantization import QuantizedWeight, Weight, quantize
from forkwright.kernels.triton import pages, rowwise
from forkwright.kernels.triton.adapters import LoraStacks
from forkwright.kernels.triton.attention import attend
from forkwright.kernels.triton.buckets import Bucket, buckets
from forkwright.kernels.triton.experts import TritonMixture
from forkwright.kernels.triton.images import DeviceImages
from forkwright.kernels.triton.inputs import StepArrays
from forkwright.kernels.triton.matrices import DenseMatrix, Matrix, QuantizedMatrix
from forkwright.kernels.triton.recurrent import TritonConvolution, TritonScan, TritonStatePool
from forkwright.kernels.triton.runner import LOGITS_AT_ONCE, TritonModel, TritonRunner
from forkwright.kernels.triton.transfers import upload
from forkwright.protocol.step import Pools

_SAMPLING_BYTES = 24
"""Sampling's memory for each logit: the logit, its score, and the keys by which alternatives are found."""

_LIVE_ACTIVATIONS = 6
"""A generous estimate of how many of the widest activations are alive at once, in and out of CUDA graphs."""


@dataclass(frozen=True)
class TritonOptions:
    device: torch.device
    dtype: torch.dtype
    step_tokens: int
    quantize: str | None = None
    kv_cache_dtype: str | None = None
    graphs: bool = False


class TritonKernels:
    """Activations are padded to the step's bucket size. `heads` is the most query heads of any layer."""

    def __init__(self, groups: KvGroups, heads: int, options: TritonOptions) -> None:
        device = options.device
        processors = (
            torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2
        )
        self._options = options
        self._groups = groups
        self._heads = heads
        self._buckets = buckets(options.step_tokens, heads, groups, options.dtype, processors)
        self._widest_activation = 0
        full, window = (
            pages.TritonPagePool(shape, options.dtype, options.kv_cache_dtype) for shape in groups
        )
        self._pools = full, window
        self._states = TritonStatePool()
        self._adapters = LoraStacks(options.step_tokens, device, options.dtype)
        self._images = DeviceImages(self._buckets[-1].rows, device, options.dtype)
        self._exports: list[Tensor] = []
        self._table_sizes: list[int] = []
        self._bucket: Bucket
        self._step: StepArrays

    @property
    def page_bytes(self) -> Pools[int]:
        full, window = self._pools
        return Pools(full.page_bytes, window.page_bytes, self._states.page_bytes)

    @property
    def working_bytes(self) -> int:
        """The memory that the largest step needs, beside the weights loaded so far and the pools."""
        largest = self._buckets[-1]
        results = torch.float32.itemsize * sum(
            division.most_results(largest.rows) * self._heads * self._groups[kind].head_size
            for kind, (_, division) in largest.tilings.items()
        )
        activations = (
            _LIVE_ACTIVATIONS * largest.rows * self._widest_activation * self._options.dtype.itemsize
        )
        return 2 * results + activations + LOGITS_AT_ONCE * _SAMPLING_BYTES

    def vector(self, values: Tensor) -> Tensor:
        return values.to(self._options.device, torch.float32, copy=True).contiguous()

    def matrix(self, *parts: Projection) -> Matrix:
        projection = Projection.stack(*parts)
        self._widest_activation = max(self._widest_activation, projection.outputs)
        return self._upload(projection, self._options.quantize)

    def exact_matrix(self, projection: Projection) -> Matrix:
        return self._upload(projection, None)

    def gated_matrix(self, gate: Projection, up: Projection) -> Matrix:
        return self.matrix(gate, up)

    def vocabulary_matrix(self, weight: Weight) -> Matrix:
        self._table_sizes.append(weight.shape[0])
        self._widest_activation = max(self._widest_activation, weight.shape[1])
        # Rounding errors in the LM head go straight into the logits, so it keeps at least eight bits.
        return self._upload(Projection(weight), self._options.quantize and "int8")

    def mixture(
        self, experts: Iterable[FeedForward], routing: Routing, activation: Activation
    ) -> Callable[[Tensor, Tensor], Tensor]:
        gates, ups, downs = zip(*experts, strict=True)
        firsts = [part for pair in zip(gates, ups, strict=True) for part in pair if part]
        widest = max(ups[0].outputs * len(firsts) // len(ups), downs[0].outputs)
        self._widest_activation = max(self._widest_activation, routing.chosen * widest)
        first, down = (
            self._upload(Projection.stack(*parts), self._options.quantize) for parts in (firsts, downs)
        )
        return TritonMixture(routing.to(self._options.device), len(ups), first, down, any(gates), activation)

    def convolution(
        self, weight: Tensor, bias: Tensor | None, activation: Activation
    ) -> Callable[[Tensor], Tensor]:
        bias = None if bias is None else self.vector(bias)
        return self._with_state(TritonConvolution(self.vector(weight.T), bias, activation))

    def scan(self, shape: Scan, weights: ScanWeights) -> Callable[[Tensor, Tensor], Tensor]:
        return self._with_state(TritonScan(shape, ScanWeights(*map(self.vector, weights))))

    def reserve_images(self, levels: int, width: int) -> None:
        self._images.reserve(levels * width)

    def reserve_exports(self, count: int, width: int) -> None:
        shape, options = (self._buckets[-1].rows, width), self._options
        self._exports += [
            torch.zeros(shape, device=options.device, dtype=options.dtype) for _ in range(count)
        ]

    def add_adapter(self, loras: Iterable[tuple[Matrix, LoraWeights]]) -> None:
        self._adapters.add(loras)

    def embed(self, table: Matrix) -> Tensor:
        return table.lines(self._step.tokens[: self._bucket.rows], self._options.dtype)

    def with_images(self, rows: Tensor, level: int) -> Tensor:
        return self._images.apply(rows, level)

    def export(self, rows: Tensor, index: int) -> None:
        self._exports[index][: len(rows)].copy_(rows)

    def exported(self, rows: Sequence[int]) -> NDArray[np.float32]:
        indices = upload(np.array(rows, np.int64), self._options.device)
        return torch.cat([each[indices] for each in self._exports], dim=1).float().cpu().numpy()

    def concatenate(self, first: Tensor, second: Tensor) -> Tensor:
        return torch.cat([first, second], dim=1)

    def rope_cos_sin(self, frequencies: Tensor, scale: float, axes: Tensor | None = None) -> Tensor:
        rows, step = self._bucket.rows, self._step
        if axes is None:
            angles = torch.outer(step.positions[:rows].float(), frequencies)
        else:
            angles = (
                step.rope_positions[: 3 * rows].view(rows, 3).float().index_select(1, axes.long())
                * frequencies
            )
        return torch.cat([angles.cos(), angles.sin()], dim=-1) * scale

    def norm(self, rows: Tensor, weight: Tensor, epsilon: float, group: int | None = None) -> Tensor:
        return rowwise.norm(rows, weight, epsilon, group or len(weight))

    def norm_heads(
        self, projected: Tensor, weights: Sequence[Tensor], epsilon: float, attention: Attention
    ) -> Tensor:
        kv_heads = self._groups[attention.kind].kv_heads
        rowwise.norm_heads(projected, weights, epsilon, attention.heads, kv_heads)
        return projected

    def scale(self, rows: Tensor, factor: float, residual: Tensor | None = None) -> Tensor:
        return rows * factor if residual is None else residual.add(rows, alpha=factor)

    def multiply(self, rows: Tensor, gates: Tensor, activation: Activation) -> Tensor:
        return rowwise.multiply(rows, gates, activation)

    def linear(self, rows: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        return matrix.multiply(rows, self._adapters.update(rows, matrix, residual))

    def gated(self, rows: Tensor, matrix: Matrix, activation: Activation) -> Tensor:
        gate, up = self.linear(rows, matrix).chunk(2, dim=1)
        return self.multiply(up, gate, activation)

    def rotate_and_store(self, projected: Tensor, cos_sin: Tensor, attention: Attention) -> Tensor:
        layer, step = self._pools[attention.kind].layer(attention.layer), self._step.attention[attention.kind]
        return pages.rotate_and_store(projected, cos_sin, attention, layer, step)

    def attend(self, queries: Tensor, attention: Attention, sinks: Tensor | None = None) -> Tensor:
        layer, step = self._pools[attention.kind].layer(attention.layer), self._step.attention[attention.kind]
        return attend(queries, attention, sinks, layer, self._bucket, step)

    def attend_part(
        self, queries: Tensor, attention: Attention, sinks: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        layer, step = self._pools[attention.kind].layer(attention.layer), self._step.attention[attention.kind]
        log_sums = queries.new_empty(len(queries), attention.heads, dtype=torch.float32)
        return attend(queries, attention, sinks, layer, self._bucket, step, log_sums), log_sums

    def keep_logit_rows(self, rows: Tensor) -> Tensor:
        """Deferred: the runner selects the logit rows before `head`, so graphs do not depend on them."""
        return rows

    def logits(self, rows: Tensor, table: Matrix, soft_cap: float | None = None) -> Tensor:
        logits = table.multiply(rows)
        return logits.float().div_(soft_cap).tanh_().mul_(soft_cap) if soft_cap else logits

    def runner(
        self, body: Callable[[], Tensor], head: Callable[[Tensor], Tensor], pages: Pools[int]
    ) -> TritonRunner:
        def run_body(bucket: Bucket, step: StepArrays) -> Tensor:
            self._bucket, self._step = bucket, step
            return body()

        for pool, count in zip((*self._pools, self._states), pages, strict=True):
            pool.allocate(count, self._options.device)
        model = TritonModel(
            self._pools, self._states, run_body, head, self._table_sizes, self._adapters, self._images
        )
        return TritonRunner(model, self._buckets, self._options.graphs)

    def page_memory(self) -> Pools[Tensor]:
        full, window = self._pools
        return Pools(full.memory, window.memory, self._states.memory)

    def _with_state(self, layer: TritonConvolution | TritonScan) -> Callable[..., Tensor]:
        offset = self._states.reserve(layer.state_floats)
        return lambda *inputs: layer(self._states.layer(offset), self._bucket, self._step.chunks, *inputs)

    def _upload(self, projection: Projection, kind: str | None) -> Matrix:
        device, dtype = self._options.device, self._options.dtype
        bias = None if projection.bias is None else projection.bias.to(device, dtype, copy=True)
        if kind or isinstance(projection.weight, QuantizedWeight):
            return QuantizedMatrix.pack(quantize(projection.weight.to(device), kind or "int8"), bias)
        return DenseMatrix(projection.weight.to(device, dtype, copy=True), bias)
