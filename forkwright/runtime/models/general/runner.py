"""Runs each step as one packed forward pass, with keys and values in page pools."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from math import prod
from typing import Any

import torch
from torch import Tensor

from forkwright.kernels.reference.sampling import sample_row
from forkwright.protocol.step import (
    PAGE_TOKENS,
    CacheKind,
    Chunk,
    LogitsRequest,
    Pools,
    SamplerOutput,
    StepPlan,
)
from forkwright.runtime.models.general.model import AttentionLayer, GeneralModel
from forkwright.runtime.models.general.packing import AttentionCall, MaskRule, PackedModel

_QUERIES_AT_ONCE = 256
"""Bounds the memory of a long chunk's masks and scores."""


class GeneralRunner:
    """A page has a row for each token, which holds the keys and values of all its group's layers."""

    def __init__(
        self, description: GeneralModel, model: Any, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._model = PackedModel(model.to(device), description.has_row_offsets)
        self._device = device
        self._layers = description.layers
        self._widths = [
            [_width(layer) * (layer.kind == kind) for layer in self._layers] for kind in CacheKind
        ]
        self._pools = [
            torch.empty(0, PAGE_TOKENS, sum(each), device=device, dtype=dtype) for each in self._widths
        ]
        self._logits = torch.empty(0)

    @property
    def page_bytes(self) -> Pools[int]:
        return Pools(*(prod(pool.shape[1:]) * pool.itemsize for pool in self._pools))

    def allocate(self, pages: Pools[int]) -> Pools[Tensor]:
        """Returns a view of each pool as bytes, with one row for each page."""
        sizes = zip(pages, self.page_bytes, strict=True)
        memory = Pools(*(torch.empty(size, dtype=torch.uint8, device=self._device) for size in sizes))
        self._pools = [
            raw.view(pool.dtype).view(len(raw), *pool.shape[1:]) if raw.numel() else pool
            for raw, pool in zip(memory, self._pools, strict=True)
        ]
        return memory

    def forward(self, plan: StepPlan) -> None:
        for pool, copies in zip(self._pools, (plan.page_copies, plan.window_copies), strict=False):
            for source, destination in copies if len(pool) else ():
                pool[destination] = pool[source]
        self._logits = self._compute(plan) if plan.chunks else torch.empty(0)

    def sample(self, requests: Sequence[LogitsRequest]) -> list[SamplerOutput]:
        rows = self._logits.float().cpu().numpy()
        return [sample_row(row, request) for row, request in zip(rows, requests, strict=True)]

    def close(self) -> None:
        vars(self).pop("_model", None)
        self._pools.clear()

    def _compute(self, plan: StepPlan) -> Tensor:
        tokens = [token for chunk in plan.chunks for token in chunk.tokens]
        positions = [position for chunk in plan.chunks for position in range(chunk.start, chunk.stop)]
        inputs = (
            torch.tensor(each, dtype=torch.long, device=self._device)
            for each in (tokens, positions, plan.logit_rows)
        )
        step = _StepAttention(self._model, plan.chunks, self._layer_caches(), self._device)
        return self._model.logits(next(inputs), next(inputs), next(inputs), step.attend)

    def _layer_caches(self) -> Iterator[tuple[AttentionLayer, Tensor]]:
        """Each layer's part of its pool, as slots by columns."""
        parts = [
            torch.split(pool.flatten(0, 1), each, 1)
            for pool, each in zip(self._pools, self._widths, strict=True)
        ]
        return ((layer, parts[layer.kind][index]) for index, layer in enumerate(self._layers))


class _StepAttention:
    """Layers are told apart by the order of their calls, since a model may run one module several times."""

    def __init__(
        self,
        model: PackedModel,
        chunks: list[Chunk],
        layers: Iterator[tuple[AttentionLayer, Tensor]],
        device: torch.device,
    ) -> None:
        self._model = model
        self._chunks = chunks
        self._layers = layers
        self._device = device
        self._slots: dict[int | None, list[Tensor]] = {}
        self._masks: dict[tuple[MaskRule, range, range], Tensor] = {}

    def attend(self, call: AttentionCall) -> Tensor:
        layer, cache = next(self._layers)
        entries = torch.cat([each[0].transpose(0, 1).flatten(1) for each in (call.keys, call.values)], dim=1)
        stops, outputs = accumulate(len(chunk.tokens) for chunk in self._chunks), []
        for chunk, slots, stop in zip(self._chunks, self._visible_slots(layer), stops, strict=True):
            count = len(chunk.tokens)
            cache[slots[-count:]] = entries[stop - count : stop].to(cache.dtype)
            queries = call.queries[:, :, stop - count : stop]
            outputs += self._attend_chunk(call, chunk, queries, layer, cache[slots].to(queries.dtype))
        return torch.cat(outputs, dim=1)

    def _attend_chunk(
        self, call: AttentionCall, chunk: Chunk, queries: Tensor, layer: AttentionLayer, entries: Tensor
    ) -> list[Tensor]:
        shapes, outputs = (layer.key_shape, layer.value_shape), []
        keys, values = (
            part.view(1, -1, *shape).transpose(1, 2)
            for part, shape in zip(torch.split(entries, list(map(prod, shapes)), 1), shapes, strict=True)
        )
        for first in range(0, len(chunk.tokens), _QUERIES_AT_ONCE):
            block = slice(first, first + _QUERIES_AT_ONCE)
            mask = self._mask(call.rule, range(chunk.start, chunk.stop)[block], _visible(chunk, layer))
            outputs.append(self._model.attention(call, queries[:, :, block], keys, values, mask))
        return outputs

    def _visible_slots(self, layer: AttentionLayer) -> list[Tensor]:
        """For each chunk, the slots that it attends to. The last of them are its own."""
        if layer.window not in self._slots:
            self._slots[layer.window] = [
                _slots(chunk.pages_of(layer.kind), _visible(chunk, layer)).to(self._device)
                for chunk in self._chunks
            ]
        return self._slots[layer.window]

    def _mask(self, rule: MaskRule, queries: range, keys: range) -> Tensor:
        if (rule, queries, keys) not in self._masks:
            self._masks[rule, queries, keys] = rule.mask(queries, keys, self._device)
        return self._masks[rule, queries, keys]


def _width(layer: AttentionLayer) -> int:
    return prod(layer.key_shape) + prod(layer.value_shape)


def _visible(chunk: Chunk, layer: AttentionLayer) -> range:
    return range(max(chunk.start + 1 - layer.window, 0) if layer.window else 0, chunk.stop)


def _slots(pages: Sequence[int], positions: range) -> Tensor:
    at = torch.arange(positions.start, positions.stop)
    return torch.tensor(pages)[at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS
