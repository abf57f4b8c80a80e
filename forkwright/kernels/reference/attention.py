"""One cache group's keys and values, and attention over them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from forkwright.kernels.interface import ABSENT_PAGE, Attention, CacheShape
from forkwright.protocol.step import PAGE_TOKENS


class ReferencePagePool:
    def __init__(self, shape: CacheShape, device: torch.device, dtype: torch.dtype) -> None:
        self.shape = shape
        page = shape.layers, PAGE_TOKENS, 2, shape.kv_heads, shape.head_size
        self.memory = torch.empty((1, *page), device=device, dtype=dtype)
        self.page_bytes = self.memory.nbytes

    def allocate(self, page_count: int) -> None:
        self.memory = self.memory.new_empty(page_count, *self.memory.shape[1:])

    def store(self, layer: int, pages: Sequence[int], start: int, keys: Tensor, values: Tensor) -> None:
        slots = _slots(pages, range(start, start + len(keys)))
        self.memory[:, layer][slots] = torch.stack([keys, values], dim=1).to(self.memory.dtype)

    def attend(
        self,
        queries: Tensor,
        positions: list[int],
        last_visible: list[int],
        pages: Sequence[int],
        attention: Attention,
        sinks: Tensor | None,
        is_part: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Attention for some of one sequence's rows, by ascending position, and its log-sum-exps."""
        window = attention.window or positions[-1] + 1
        in_window = range(max(positions[0] + 1 - window, 0), last_visible[-1] + 1)
        visible = [at for at in in_window if not is_part or pages[at // PAGE_TOKENS] != ABSENT_PAGE]
        keys, values = self.memory[:, attention.layer][_slots(pages, visible)].float().unbind(1)
        grouped = torch.unflatten(queries, -1, (self.shape.kv_heads, -1, self.shape.head_size))
        scores = torch.einsum("rhgd,phd->hgrp", grouped, keys) * attention.scale
        if attention.soft_cap:
            scores = torch.tanh(scores / attention.soft_cap) * attention.soft_cap
        distance = (torch.tensor(positions)[:, None] - torch.tensor(visible)).to(scores.device)
        is_later = (torch.tensor(last_visible)[:, None] < torch.tensor(visible)).to(scores.device)
        scores = scores.masked_fill(is_later | (distance >= window), -torch.inf)
        if sinks is not None:
            sinks = sinks.view(self.shape.kv_heads, -1, 1, 1).expand(-1, -1, len(positions), 1)
            scores = torch.cat([scores, sinks], dim=-1)
        log_sums = scores.logsumexp(-1).clamp(min=-1e30)
        weights = (scores - log_sums[..., None]).exp()[..., : len(visible)]
        outputs = torch.einsum("hgrp,phd->rhgd", weights, values).flatten(1)
        return outputs, log_sums.flatten(0, 1).T / math.log(2)


def _slots(pages: Sequence[int], positions: Sequence[int]) -> tuple[list[int], list[int]]:
    return [pages[at // PAGE_TOKENS] for at in positions], [at % PAGE_TOKENS for at in positions]
