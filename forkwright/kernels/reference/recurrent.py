"""The recurrent operations, one token at a time, and the pool of their states."""

import math
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from forkwright.kernels.interface import L2_NORM_EPSILON, Scan
from forkwright.kernels.layer_weights import ScanWeights
from forkwright.protocol.step import NO_STATE, Chunk

Update = Callable[..., tuple[Tensor, Tensor]]
"""From a state and one row of each input, to the next state and a row of output."""


class ReferenceStatePool:
    def __init__(self, device: torch.device) -> None:
        self.memory = torch.empty(0, device=device)
        self.page_floats = 0

    def allocate(self, page_count: int) -> None:
        self.memory = self.memory.new_empty(page_count, self.page_floats)

    def add_layer(self, shape: tuple[int, ...], update: Update) -> Callable[..., Tensor]:
        """Reserve a state in every page. Returns a function of a step's chunks, and then its inputs."""
        own = slice(self.page_floats, self.page_floats + math.prod(shape))
        self.page_floats = own.stop

        def outputs(chunks: Iterable[Chunk], *inputs: Tensor) -> Iterator[Tensor]:
            pages, rows = self.memory[:, own].view(len(self.memory), *shape), zip(*inputs, strict=True)
            for chunk in chunks:
                state, saves = pages.new_zeros(shape), dict(chunk.saves)
                if chunk.state != NO_STATE:
                    state = pages[chunk.state].clone()
                for position in range(chunk.start + 1, chunk.stop + 1):
                    state, output = update(state, *next(rows))
                    if position in saves:
                        pages[saves[position]] = state
                    yield output

        return lambda *arguments: torch.stack(list(outputs(*arguments)))


def convolve(weight: Tensor, bias: Tensor, earlier: Tensor, row: Tensor) -> tuple[Tensor, Tensor]:
    window = torch.cat([earlier, row[:, None]], dim=1)
    return window[:, 1:], (window * weight).sum(1) + bias


def scan(
    shape: Scan, weights: ScanWeights, state: Tensor, row: Tensor, gates: Tensor
) -> tuple[Tensor, Tensor]:
    """`state` is value heads by key dimensions by value dimensions."""
    keys_size, heads = shape.key_heads * shape.key_size, shape.value_heads
    queries, keys = row[: 2 * keys_size].view(2, shape.key_heads, -1).repeat_interleave(shape.group, dim=1)
    values = row[2 * keys_size :].view(heads, -1)
    step = functional.softplus(gates[:heads] + weights.step_bias).clamp(*shape.step_limits)
    state = state * torch.exp(-weights.decay_rates * step)[:, None, None]
    if shape.is_delta_rule:
        queries, keys = _unit_length(queries) / math.sqrt(shape.key_size), _unit_length(keys)
        written = torch.sigmoid(gates[heads:, None]) * (values - torch.einsum("hk,hkv->hv", keys, state))
    else:
        written = step[:, None] * values
    state = state + keys[:, :, None] * written[:, None, :]
    return state, (torch.einsum("hk,hkv->hv", queries, state) + weights.skips[:, None] * values).flatten()


def _unit_length(heads: Tensor) -> Tensor:
    return heads * torch.rsqrt(heads.square().sum(-1, keepdim=True) + L2_NORM_EPSILON)
