"""A mixture of experts as two grouped products. The host never learns the routing, so graphs can hold it.

A pair is a row with one of its chosen experts. Pairs are sorted by expert, and a tile holds those of one.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from forkwright.kernels.interface import Activation
from forkwright.kernels.layer_weights import Routing
from forkwright.kernels.triton import rowwise
from forkwright.kernels.triton.launch import launch
from forkwright.kernels.triton.matrices import Matrix
from forkwright.kernels.triton.products import Tile, WeightArguments, tile_for, tile_product


class Pairs(NamedTuple):
    order: tl.tensor
    """The pairs' numbers, by expert."""
    counts: tl.tensor
    """For each expert, padded with zeros to a power of two."""
    padded_experts: tl.constexpr


@dataclass(frozen=True)
class TritonMixture:
    routing: Routing
    experts: int
    first: Matrix
    """For each expert in turn, its gate's outputs if it has a gate, and then its up projection's."""
    down: Matrix
    has_gate: bool
    activation: Activation

    def __call__(self, rows: Tensor, scores: Tensor) -> Tensor:
        weights, choices = self.routing.choose(scores.float())
        pairs = self._sorted(choices.flatten())
        inner = self._multiply(rows, self.first, pairs, self.routing.chosen)
        gate, up = inner.chunk(2, dim=1) if self.has_gate else (inner, inner)
        outputs = self._multiply(rowwise.multiply(up, gate, self.activation), self.down, pairs, 1)
        return torch.bmm(weights[:, None].to(rows.dtype), outputs.view(len(rows), self.routing.chosen, -1))[
            :, 0
        ]

    def _sorted(self, choices: Tensor) -> Pairs:
        """`bincount` would wait for the device, to learn the largest choice."""
        padded = triton.next_power_of_2(self.experts)
        counts = choices.new_zeros(padded).scatter_add(0, choices, torch.ones_like(choices))
        return Pairs(choices.argsort(), counts, tl.constexpr(padded))

    def _multiply(self, rows: Tensor, matrix: Matrix, pairs: Pairs, pairs_per_row: int) -> Tensor:
        count, outputs = len(pairs.order), matrix.outputs // self.experts
        tile, out = tile_for(count // self.experts), rows.new_empty(count, outputs)
        # Each expert that is chosen may leave one tile partly empty.
        grid = (count // tile.rows.value + min(self.experts, count), triton.cdiv(outputs, tile.outputs.value))
        inputs = matrix.reordered(rows).contiguous()
        launch(_multiply_grouped, grid, inputs, pairs, matrix.arguments, out, outputs, pairs_per_row, tile)
        return out


@triton.jit
def _multiply_grouped(
    rows: tl.tensor,
    pairs: Pairs,
    weights: WeightArguments,
    out: tl.tensor,
    outputs: tl.constexpr,
    pairs_per_row: tl.constexpr,
    tile: Tile,
) -> None:
    experts = tl.arange(0, pairs.padded_experts)
    counts = tl.load(pairs.counts + experts).to(tl.int32)
    tiles = (counts + tile.rows - 1) // tile.rows
    is_earlier = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert = tl.sum(is_earlier.to(tl.int32), 0)
    if expert < pairs.padded_experts:
        own_tile = tl.program_id(0) - tl.sum(tl.where(is_earlier, tiles, 0), 0)
        own = own_tile * tile.rows + tl.arange(0, tile.rows)[:, None]
        live_rows = own < tl.load(pairs.counts + expert)
        pair = tl.load(pairs.order + tl.sum(tl.where(is_earlier, counts, 0), 0) + own, live_rows, 0)
        output = tl.program_id(1) * tile.outputs + tl.arange(0, tile.outputs)
        row_starts, lines = (
            rows + pair // pairs_per_row * weights.inputs,
            expert.to(tl.int64) * outputs + output,
        )
        sums = tile_product(row_starts, live_rows, weights, lines, output < outputs, 0, weights.inputs, tile)
        tl.store(out + pair * outputs + output[None, :], sums, live_rows & (output < outputs)[None, :])
