"""The kernels in plain torch: what every back end must compute, and a fallback for any device."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from forkwright.kernels.experts import mix
from forkwright.kernels.interface import Activation, Attention, CacheShape, FeedForward, LoraWeights, Routing
from forkwright.kernels.projection import Projection
from forkwright.kernels.quantization import QuantizedWeight, Weight, dense
from forkwright.kernels.reference_sampling import sample_row
from forkwright.protocol.errors import EngineError
from forkwright.protocol.step import PAGE_TOKENS, LogitsRequest, SamplerOutput, StepPlan


class ReferenceKernels:
    """Activations are float32. The KV cache and unquantized weights are `dtype`."""

    def __init__(self, cache: CacheShape, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        self._cache = cache
        self._device = device
        self._dtype = dtype
        self._pool = self._new_pool(1)
        self._plan = StepPlan([], [], [])
        self._adapters: dict[int, dict[int, LoraWeights]] = {0: {}}
        self.page_bytes = self._pool.nbytes

    def vector(self, values: Tensor) -> Tensor:
        return values.to(self._device, torch.float32, copy=True)

    def matrix(self, projection: Projection) -> Projection:
        weight, bias = projection.weight, None if projection.bias is None else self.vector(projection.bias)
        if isinstance(weight, QuantizedWeight):
            return Projection(weight.to(self._device), bias)
        return Projection(weight.to(self._device, self._dtype, copy=True), bias)

    def gated_matrix(self, gate: Projection, up: Projection) -> Projection:
        return self.matrix(Projection.stack(gate, up))

    def vocabulary_matrix(self, weight: Weight) -> Projection:
        return self.matrix(Projection(weight))

    def mixture(
        self, router: Projection, experts: Iterable[FeedForward], routing: Routing, activation: Activation
    ) -> Callable[[Tensor], Tensor]:
        def expert(gate_and_up: Projection, down: Projection, rows: Tensor) -> Tensor:
            return self.linear(self.gated(rows, gate_and_up, activation), down)

        router_matrix = self.matrix(router)
        networks = [
            partial(expert, self.gated_matrix(gate, up), self.matrix(down)) for gate, up, down in experts
        ]
        return lambda rows: mix(rows, self.linear(rows, router_matrix), routing, networks)

    def add_adapter(self, loras: Iterable[tuple[Projection, LoraWeights]]) -> None:
        by_matrix = {id(matrix): LoraWeights(*map(self.vector, lora)) for matrix, lora in loras}
        self._adapters[len(self._adapters)] = by_matrix

    def embed(self, table: Projection) -> Tensor:
        tokens = torch.tensor([token for chunk in self._plan.chunks for token in chunk.tokens])
        return dense(table.take_outputs(tokens).weight).float()

    def rope_cos_sin(self, frequencies: Tensor, scale: float) -> Tensor:
        positions = [position for _, position in self._pages_and_positions()]
        angles = torch.outer(torch.tensor(positions, device=self._device).float(), frequencies)
        return torch.cat([angles.cos(), angles.sin()], dim=-1) * scale

    def norm(self, rows: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return functional.rms_norm(rows, weight.shape, weight, epsilon)

    def norm_heads(
        self, projected: Tensor, weights: tuple[Tensor, Tensor], epsilon: float, attention: Attention
    ) -> Tensor:
        queries, keys, values = self._split_heads(projected, attention)
        normed = self.norm(queries, weights[0], epsilon), self.norm(keys, weights[1], epsilon)
        return torch.cat([*normed, values], dim=1).flatten(1)

    def scale(self, rows: Tensor, factor: float, residual: Tensor | None = None) -> Tensor:
        return rows * factor if residual is None else rows * factor + residual

    def linear(self, rows: Tensor, matrix: Projection, residual: Tensor | None = None) -> Tensor:
        result = functional.linear(rows.to(self._dtype), dense(matrix.weight).to(self._dtype)).float()
        if matrix.bias is not None:
            result += matrix.bias
        for adapter, loras in self._adapters.items():
            if lora := loras.get(id(matrix)):
                indices = self._rows_of(adapter, len(rows))
                result[indices] += rows[indices] @ lora.down.T @ lora.up.T
        return result if residual is None else result + residual

    def gated(self, rows: Tensor, matrix: Projection, activation: Activation) -> Tensor:
        gate, up = self.linear(rows, matrix).chunk(2, dim=-1)
        if activation is Activation.SILU:
            return functional.silu(gate) * up
        return functional.gelu(gate, approximate="tanh") * up

    def rotate_and_store(self, projected: Tensor, cos_sin: Tensor, attention: Attention) -> Tensor:
        queries, keys, values = self._split_heads(projected, attention)
        pages = [table[position // PAGE_TOKENS] for table, position in self._pages_and_positions()]
        slots = [position % PAGE_TOKENS for _, position in self._pages_and_positions()]
        entries = torch.stack([_rotate(keys, cos_sin), values], dim=1)
        self._pool[:, attention.layer][pages, slots] = entries.to(self._dtype)
        return _rotate(queries, cos_sin).flatten(1)

    def attend(self, queries: Tensor, attention: Attention) -> Tensor:
        pages_and_positions, rows = self._pages_and_positions(), self._row_numbers(len(queries))
        result = torch.empty_like(queries)
        first_row = 0
        for chunk in self._plan.chunks:
            indices = [index for index, row in enumerate(rows) if 0 <= row - first_row < len(chunk.tokens)]
            first_row += len(chunk.tokens)
            if indices:
                positions = [pages_and_positions[rows[index]][1] for index in indices]
                result[indices] = self._attend_sequence(queries[indices], positions, chunk.pages, attention)
        return result

    def keep_logit_rows(self, rows: Tensor) -> Tensor:
        return rows[self._plan.logit_rows]

    def logits(self, rows: Tensor, table: Projection, soft_cap: float | None = None) -> Tensor:
        logits = self.linear(rows, table)
        return torch.tanh(logits / soft_cap) * soft_cap if soft_cap else logits

    def runner(
        self, body: Callable[[], Tensor], head: Callable[[Tensor], Tensor], page_count: int
    ) -> "ReferenceRunner":
        self._pool = self._new_pool(page_count)

        def step(plan: StepPlan) -> Tensor:
            if any(chunk.adapter not in self._adapters for chunk in plan.chunks):
                raise EngineError("The plan names an adapter that is not loaded")
            self._plan = plan
            for source, destination in plan.page_copies:
                self._pool[destination] = self._pool[source]
            return head(body()) if plan.chunks else torch.empty(0)

        return ReferenceRunner(step, page_count)

    def page_memory(self) -> Tensor:
        return self._pool.flatten(1).view(torch.uint8)

    def _new_pool(self, page_count: int) -> Tensor:
        shape = (page_count, self._cache.layers, PAGE_TOKENS, 2, self._cache.kv_heads, self._cache.head_size)
        return torch.empty(shape, device=self._device, dtype=self._dtype)

    def _pages_and_positions(self) -> list[tuple[list[int], int]]:
        """Each row's page table and position."""
        chunks = self._plan.chunks
        return [(chunk.pages, chunk.start + index) for chunk in chunks for index in range(len(chunk.tokens))]

    def _row_numbers(self, count: int) -> Sequence[int]:
        """Which of the step's rows a tensor of `count` rows holds: all, or else the logit rows."""
        return range(count) if count == len(self._pages_and_positions()) else self._plan.logit_rows

    def _rows_of(self, adapter: int, count: int) -> list[int]:
        adapters = [chunk.adapter for chunk in self._plan.chunks for _ in chunk.tokens]
        return [index for index, row in enumerate(self._row_numbers(count)) if adapters[row] == adapter]

    def _split_heads(self, projected: Tensor, attention: Attention) -> Sequence[Tensor]:
        heads = torch.unflatten(projected, -1, (-1, self._cache.head_size))
        return torch.split(heads, [attention.heads, *[self._cache.kv_heads] * 2], dim=1)

    def _attend_sequence(
        self, queries: Tensor, positions: list[int], pages: list[int], attention: Attention
    ) -> Tensor:
        length = positions[-1] + 1
        keys, values = self._pool[pages, attention.layer].flatten(0, 1)[:length].float().unbind(1)
        grouped = torch.unflatten(queries, -1, (self._cache.kv_heads, -1, self._cache.head_size))
        scores = torch.einsum("rhgd,phd->hgrp", grouped, keys) * attention.scale
        if attention.soft_cap:
            scores = torch.tanh(scores / attention.soft_cap) * attention.soft_cap
        distance = (torch.tensor(positions)[:, None] - torch.arange(length)).to(self._device)
        masked = (distance < 0) | (distance >= (attention.window or length))
        weights = scores.masked_fill(masked, -torch.inf).softmax(-1)
        return torch.einsum("hgrp,phd->rhgd", weights, values).flatten(1)


class ReferenceRunner:
    def __init__(self, step: Callable[[StepPlan], Tensor], page_count: int) -> None:
        self.page_count = page_count
        self._step = step
        self._logits = torch.empty(0)

    def forward(self, plan: StepPlan) -> None:
        self._logits = self._step(plan)

    def sample(self, requests: Sequence[LogitsRequest]) -> list[SamplerOutput]:
        rows = self._logits.cpu().numpy()
        return [sample_row(row, request) for row, request in zip(rows, requests, strict=True)]

    def close(self) -> None:
        vars(self).pop("_step", None)


def _rotate(heads: Tensor, cos_sin: Tensor) -> Tensor:
    cosines, sines = cos_sin[:, None].chunk(2, dim=-1)
    first, second = heads[..., : cos_sin.shape[1]].chunk(2, dim=-1)
    unrotated = heads[..., cos_sin.shape[1] :]
    return torch.cat([first * cosines - second * sines, second * cosines + first * sines, unrotated], dim=-1)
