"""The kernels in plain torch: what every back end must compute, and a fallback for any device."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from forkwright.kernels.interface import Activation, Attention, CacheShape
from forkwright.kernels.projection import Projection
from forkwright.kernels.quantization import Groups, Weight, dense
from forkwright.kernels.reference_sampling import answer_question
from forkwright.protocol.step import PAGE_TOKENS, Answer, Question, StepPlan


class ReferenceKernels:
    """Activations are float32. Pages are `dtype`, as are weights that did not come quantized."""

    def __init__(self, cache: CacheShape, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        self._cache = cache
        self._device = device
        self._dtype = dtype
        self._pool = self._new_pool(1)
        self._plan = StepPlan([], [], [])
        self.page_bytes = self._pool.nbytes

    def vector(self, values: Tensor) -> Tensor:
        return values.to(self._device, torch.float32, copy=True)

    def matrix(self, projection: Projection) -> Projection:
        weight, bias = projection.weight, None if projection.bias is None else self.vector(projection.bias)
        if isinstance(weight, Groups):
            return Projection(weight.to(self._device), bias)
        return Projection(weight.to(self._device, self._dtype, copy=True), bias)

    def gated_matrix(self, gate: Projection, up: Projection) -> Projection:
        return self.matrix(Projection.stack(gate, up))

    def vocabulary_matrix(self, weight: Weight) -> Projection:
        return self.matrix(Projection(weight))

    def embed(self, table: Projection) -> Tensor:
        tokens = torch.tensor([token for chunk in self._plan.chunks for token in chunk.tokens])
        return dense(table.take_outputs(tokens).weight).float()

    def rotation(self, frequencies: Tensor, scale: float) -> Tensor:
        positions = [position for _, position in self._places()]
        angles = torch.outer(torch.tensor(positions, device=self._device).float(), frequencies)
        return torch.cat([angles.cos(), angles.sin()], dim=-1) * scale

    def norm(self, rows: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return functional.rms_norm(rows, weight.shape, weight, epsilon)

    def linear(self, rows: Tensor, matrix: Projection, residual: Tensor | None = None) -> Tensor:
        result = functional.linear(rows.to(self._dtype), dense(matrix.weight).to(self._dtype)).float()
        if matrix.bias is not None:
            result += matrix.bias
        return result if residual is None else result + residual

    def gated(self, rows: Tensor, matrix: Projection, activation: Activation) -> Tensor:
        gate, up = self.linear(rows, matrix).chunk(2, dim=-1)
        if activation is Activation.SILU:
            return functional.silu(gate) * up
        return functional.gelu(gate, approximate="tanh") * up

    def rotate_and_store(self, projected: Tensor, rotation: Tensor, attention: Attention) -> Tensor:
        heads = projected.unflatten(-1, (-1, self._cache.head_size))
        queries, keys, values = heads.split_with_sizes([attention.heads, *[self._cache.kv_heads] * 2], dim=1)
        pages = [table[position // PAGE_TOKENS] for table, position in self._places()]
        slots = [position % PAGE_TOKENS for _, position in self._places()]
        entries = torch.stack([_rotate(keys, rotation), values], dim=1)
        self._pool[:, attention.layer][pages, slots] = entries.to(self._dtype)
        return _rotate(queries, rotation).flatten(1)

    def attend(self, queries: Tensor, attention: Attention) -> Tensor:
        # A step whose rows were thinned by `keep_logit_rows` is told apart by its length.
        places = self._places()
        rows = range(len(places)) if len(queries) == len(places) else self._plan.logit_rows
        result = torch.empty_like(queries)
        first_row = 0
        for chunk in self._plan.chunks:
            own = [index for index, row in enumerate(rows) if 0 <= row - first_row < len(chunk.tokens)]
            first_row += len(chunk.tokens)
            if own:
                positions = [places[rows[index]][1] for index in own]
                result[own] = self._attend_sequence(queries[own], positions, chunk.pages, attention)
        return result

    def keep_logit_rows(self, rows: Tensor) -> Tensor:
        return rows[self._plan.logit_rows]

    def logits(self, rows: Tensor, table: Projection) -> Tensor:
        return self.linear(rows, table)

    def runner(self, forward: Callable[[], Tensor], page_count: int) -> "ReferenceRunner":
        self._pool = self._new_pool(page_count)

        def step(plan: StepPlan) -> Tensor:
            self._plan = plan
            for source, destination in plan.page_copies:
                self._pool[destination] = self._pool[source]
            return forward() if plan.chunks else torch.empty(0)

        return ReferenceRunner(step, page_count)

    def page_memory(self) -> Tensor:
        return self._pool.flatten(1).view(torch.uint8)

    def _new_pool(self, page_count: int) -> Tensor:
        shape = (page_count, self._cache.layers, PAGE_TOKENS, 2, self._cache.kv_heads, self._cache.head_size)
        return torch.empty(shape, device=self._device, dtype=self._dtype)

    def _places(self) -> list[tuple[list[int], int]]:
        """Each row's page table and position."""
        chunks = self._plan.chunks
        return [(chunk.pages, chunk.start + index) for chunk in chunks for index in range(len(chunk.tokens))]

    def _attend_sequence(
        self, queries: Tensor, positions: list[int], pages: list[int], attention: Attention
    ) -> Tensor:
        length = positions[-1] + 1
        keys, values = self._pool[pages, attention.layer].flatten(0, 1)[:length].float().unbind(1)
        grouped = queries.unflatten(-1, (self._cache.kv_heads, -1, self._cache.head_size))
        scores = torch.einsum("rhgd,phd->hgrp", grouped, keys) * attention.scale
        if attention.soft_cap:
            scores = torch.tanh(scores / attention.soft_cap) * attention.soft_cap
        age = (torch.tensor(positions)[:, None] - torch.arange(length)).to(self._device)
        hidden = (age < 0) | (age >= (attention.window or length))
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        return torch.einsum("hgrp,phd->rhgd", weights, values).flatten(1)


class ReferenceRunner:
    def __init__(self, step: Callable[[StepPlan], Tensor], page_count: int) -> None:
        self.page_count = page_count
        self._step = step
        self._logits = torch.empty(0)

    def forward(self, plan: StepPlan) -> None:
        self._logits = self._step(plan)

    def answer(self, questions: Sequence[Question]) -> list[Answer]:
        rows = self._logits.cpu().numpy()
        return [answer_question(row, question) for row, question in zip(rows, questions, strict=True)]

    def close(self) -> None:
        vars(self).pop("_step", None)


def _rotate(heads: Tensor, rotation: Tensor) -> Tensor:
    cosines, sines = rotation[:, None].chunk(2, dim=-1)
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * cosines - second * sines, second * cosines + first * sines], dim=-1)
