"""The reference back end. It runs each operation at once, on a step's plan."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from forkwright.kernels.interface import Activation, Attention, KvGroups, Scan
from forkwright.kernels.layer_weights import FeedForward, LoraWeights, Routing, ScanWeights
from forkwright.kernels.projection import Projection
from forkwright.kernels.quantization import QuantizedWeight, Weight, dense
from forkwright.kernels.reference import recurrent, rowwise
from forkwright.kernels.reference.attention import ReferencePagePool
from forkwright.kernels.reference.experts import mix
from forkwright.kernels.reference.sampling import sample_row
from forkwright.protocol.errors import EngineError
from forkwright.protocol.step import Chunk, LogitsRequest, Pools, SamplerOutput, StepPlan


class ReferenceKernels:
    """Activations and recurrent states are float32. The KV cache and unquantized weights are `dtype`."""

    def __init__(self, cache: KvGroups, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        self._device = device
        self._dtype = dtype
        self._pools = [ReferencePagePool(shape, device, dtype) for shape in cache]
        self._states = recurrent.ReferenceStatePool(device)
        self._plan = StepPlan([], [], [])
        self._adapters: dict[int, dict[int, LoraWeights]] = {0: {}}

    @property
    def page_bytes(self) -> Pools[int]:
        full, window = self._pools
        return Pools(full.page_bytes, window.page_bytes, self._states.page_floats * torch.float32.itemsize)

    def vector(self, values: Tensor) -> Tensor:
        return values.to(self._device, torch.float32, copy=True)

    def matrix(self, *parts: Projection) -> Projection:
        projection = Projection.stack(*parts)
        weight, bias = projection.weight, None if projection.bias is None else self.vector(projection.bias)
        if isinstance(weight, QuantizedWeight):
            return Projection(weight.to(self._device), bias)
        return Projection(weight.to(self._device, self._dtype, copy=True), bias)

    def exact_matrix(self, projection: Projection) -> Projection:
        return self.matrix(projection)

    def gated_matrix(self, gate: Projection, up: Projection) -> Projection:
        return self.matrix(gate, up)

    def vocabulary_matrix(self, weight: Weight) -> Projection:
        return self.matrix(Projection(weight))

    def mixture(
        self, experts: Iterable[FeedForward], routing: Routing, activation: Activation
    ) -> Callable[[Tensor, Tensor], Tensor]:
        def load(gate: Projection | None, up: Projection, down: Projection) -> Callable[[Tensor], Tensor]:
            first, second = self.gated_matrix(gate or up, up), self.matrix(down)
            return lambda rows: self.linear(self.gated(rows, first, activation), second)

        return partial(mix, routing.to(self._device), [load(*expert) for expert in experts])

    def convolution(
        self, weight: Tensor, bias: Tensor | None, activation: Activation
    ) -> Callable[[Tensor], Tensor]:
        channels, taps = weight.shape
        bias = torch.zeros(channels) if bias is None else bias
        update = partial(recurrent.convolve, self.vector(weight), self.vector(bias))
        run = self._states.add_layer((channels, taps - 1), update)
        return lambda rows: rowwise.ACTIVATIONS[activation](run(self._plan.chunks, rows))

    def scan(self, shape: Scan, weights: ScanWeights) -> Callable[[Tensor, Tensor], Tensor]:
        update = partial(recurrent.scan, shape, ScanWeights(*map(self.vector, weights)))
        run = self._states.add_layer((shape.value_heads, shape.key_size, shape.value_size), update)
        return lambda rows, gates: run(self._plan.chunks, rows, gates)

    def reserve_images(self, levels: int, width: int) -> None:
        """It reads them from the plan."""

    def reserve_exports(self, count: int, width: int) -> None:
        self._exports = [torch.empty(0)] * count

    def add_adapter(self, loras: Iterable[tuple[Projection, LoraWeights]]) -> None:
        by_matrix = {id(matrix): LoraWeights(*map(self.vector, lora)) for matrix, lora in loras}
        self._adapters[len(self._adapters)] = by_matrix

    def embed(self, table: Projection) -> Tensor:
        tokens = torch.tensor([token for chunk in self._plan.chunks for token in chunk.tokens])
        return dense(table.take_outputs(tokens).weight).float()

    def with_images(self, rows: Tensor, level: int) -> Tensor:
        for chunk, own, positions in self._chunk_rows(len(rows)):
            for image in chunk.images:
                features = torch.tensor(image.level(level, rows.shape[1]), device=self._device)
                by_position = dict(zip(image.positions, features, strict=True))
                for row, position in enumerate(positions, own.start):
                    if position in by_position:
                        rows[row] = by_position[position] + (rows[row] if level else 0)
        return rows

    def export(self, rows: Tensor, index: int) -> None:
        self._exports[index] = rows.clone()

    def exported(self, rows: Sequence[int]) -> NDArray[np.float32]:
        return torch.cat(self._exports, dim=1)[list(rows)].cpu().numpy()

    def concatenate(self, first: Tensor, second: Tensor) -> Tensor:
        return torch.cat([first, second], dim=1)

    def rope_cos_sin(self, frequencies: Tensor, scale: float, axes: Tensor | None = None) -> Tensor:
        positions = self._positions()[:, None]
        if axes is not None:
            rope_rows = [row for chunk in self._plan.chunks for row in chunk.rope_rows()]
            positions = torch.tensor(rope_rows, device=self._device)[:, axes.long()]
        angles = positions.float() * frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=-1) * scale

    def norm(self, rows: Tensor, weight: Tensor, epsilon: float, group: int | None = None) -> Tensor:
        groups = torch.unflatten(rows, -1, (-1, group or len(weight)))
        return functional.rms_norm(groups, groups.shape[-1:], eps=epsilon).flatten(-2) * weight

    def norm_heads(
        self, projected: Tensor, weights: Sequence[Tensor], epsilon: float, attention: Attention
    ) -> Tensor:
        parts = self._split_heads(projected, attention)
        normed = [self.norm(part, weight, epsilon) for part, weight in zip(parts, weights, strict=False)]
        return torch.cat([*normed, *parts[len(normed) :]], dim=1).flatten(1)

    def scale(self, rows: Tensor, factor: float, residual: Tensor | None = None) -> Tensor:
        return rows * factor if residual is None else rows * factor + residual

    def multiply(self, rows: Tensor, gates: Tensor, activation: Activation) -> Tensor:
        return rowwise.multiply(rows, gates, activation)

    def linear(self, rows: Tensor, matrix: Projection, residual: Tensor | None = None) -> Tensor:
        result = functional.linear(rows.to(self._dtype), dense(matrix.weight).to(self._dtype)).float()
        if matrix.bias is not None:
            result += matrix.bias
        for adapter, loras in self._adapters.items():
            if lora := loras.get(id(matrix)):
                for chunk, own, _ in self._chunk_rows(len(rows)):
                    if chunk.adapter == adapter:
                        result[own] += rows[own] @ lora.down.T @ lora.up.T
        return result if residual is None else result + residual

    def gated(self, rows: Tensor, matrix: Projection, activation: Activation) -> Tensor:
        gate, up = self.linear(rows, matrix).chunk(2, dim=-1)
        return self.multiply(up, gate, activation)

    def rotate_and_store(self, projected: Tensor, cos_sin: Tensor, attention: Attention) -> Tensor:
        queries, *keys_and_values = self._split_heads(projected, attention)
        if attention.stores:
            keys, values = rowwise.rotate(keys_and_values[0], cos_sin), keys_and_values[1]
            for chunk, own, _ in self._chunk_rows(len(projected)):
                pages = chunk.pages_of(attention.kind)
                self._pools[attention.kind].store(attention.layer, pages, chunk.start, keys[own], values[own])
        queries = rowwise.rotate(queries, cos_sin).flatten(1)
        if attention.query_scaling:
            return rowwise.scale_queries(queries, self._positions(), attention.query_scaling)
        return queries

    def attend(self, queries: Tensor, attention: Attention, sinks: Tensor | None = None) -> Tensor:
        return self._attend(queries, attention, sinks, is_part=False)[0]

    def attend_part(
        self, queries: Tensor, attention: Attention, sinks: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        return self._attend(queries, attention, sinks, is_part=True)

    def keep_logit_rows(self, rows: Tensor) -> Tensor:
        return rows[self._plan.logit_rows]

    def logits(self, rows: Tensor, table: Projection, soft_cap: float | None = None) -> Tensor:
        logits = self.linear(rows, table)
        return torch.tanh(logits / soft_cap) * soft_cap if soft_cap else logits

    def runner(
        self, body: Callable[[], Tensor], head: Callable[[Tensor], Tensor], pages: Pools[int]
    ) -> "ReferenceRunner":
        full, window = self._pools
        full.allocate(pages.full)
        window.allocate(pages.window)
        self._states.allocate(pages.recurrent)

        def step(plan: StepPlan) -> Tensor:
            if any(chunk.adapter not in self._adapters for chunk in plan.chunks):
                raise EngineError("The plan names an adapter that is not loaded")
            self._plan = plan
            for pool, copies in ((full, plan.page_copies), (window, plan.window_copies)):
                for source, destination in copies:
                    pool.memory[destination] = pool.memory[source]
            return head(body()) if plan.chunks else torch.empty(0)

        return ReferenceRunner(step)

    def page_memory(self) -> Pools[Tensor]:
        full, window = self._pools
        return Pools(*map(_as_bytes, (full.memory, window.memory, self._states.memory)))

    def _attend(
        self, queries: Tensor, attention: Attention, sinks: Tensor | None, is_part: bool
    ) -> tuple[Tensor, Tensor]:
        pool, result = self._pools[attention.kind], torch.empty_like(queries)
        log_sums = queries.new_empty(len(queries), attention.heads)
        for chunk, own, positions in self._chunk_rows(len(queries)):
            pages = chunk.pages_of(attention.kind)
            ends = chunk.last_visible() if attention.sees_whole_images else range(chunk.start, chunk.stop)
            last_visible = [ends[position - chunk.start] for position in positions]
            result[own], log_sums[own] = pool.attend(
                queries[own], positions, last_visible, pages, attention, sinks, is_part
            )
        return result, log_sums

    def _positions(self) -> Tensor:
        positions = [at for chunk in self._plan.chunks for at in range(chunk.start, chunk.stop)]
        return torch.tensor(positions, device=self._device)

    def _chunk_rows(self, count: int) -> Iterator[tuple[Chunk, slice, list[int]]]:
        """Each chunk's rows and their positions, in a tensor of `count` rows: all, or else the logit rows."""
        chunks = self._plan.chunks
        has_all = count == sum(len(chunk.tokens) for chunk in chunks)
        held = set(range(count) if has_all else self._plan.logit_rows)
        first_row = first_index = 0
        for chunk in chunks:
            positions = [
                chunk.start + index for index in range(len(chunk.tokens)) if first_row + index in held
            ]
            if positions:
                yield chunk, slice(first_index, first_index + len(positions)), positions
            first_row, first_index = first_row + len(chunk.tokens), first_index + len(positions)

    def _split_heads(self, projected: Tensor, attention: Attention) -> Sequence[Tensor]:
        shape = self._pools[attention.kind].shape
        heads = torch.unflatten(projected, -1, (-1, shape.head_size))
        return torch.split(heads, [attention.heads, *[shape.kv_heads] * 2 * attention.stores], dim=1)


class ReferenceRunner:
    def __init__(self, step: Callable[[StepPlan], Tensor]) -> None:
        self._step = step
        self._logits = torch.empty(0)

    def forward(self, plan: StepPlan) -> None:
        self._logits = self._step(plan)

    def sample(self, requests: Sequence[LogitsRequest]) -> list[SamplerOutput]:
        rows = self._logits.cpu().numpy()
        return [sample_row(row, request) for row, request in zip(rows, requests, strict=True)]

    def close(self) -> None:
        vars(self).pop("_step", None)


def _as_bytes(pages: Tensor) -> Tensor:
    flat = pages.flatten(1)
    return flat.view(torch.uint8) if flat.shape[1] else flat.to(torch.uint8)
