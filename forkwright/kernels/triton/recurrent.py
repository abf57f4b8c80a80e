"""The recurrent kernels, and the pool of their float32 states.

A program loads its part of a state once, keeps it in registers through a chunk's rows, and stores it where
the plan has a save. No other program touches that part, so a save may overwrite the page that was read.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from forkwright.kernels.interface import L2_NORM_EPSILON, Activation, Scan
from forkwright.kernels.layer_weights import ScanWeights
from forkwright.kernels.triton.buckets import Bucket
from forkwright.kernels.triton.inputs import ChunkArrays
from forkwright.kernels.triton.launch import launch
from forkwright.kernels.triton.pages import TritonPool
from forkwright.kernels.triton.rowwise import activate

_L2_NORM_EPSILON = tl.constexpr(L2_NORM_EPSILON)

_CHANNEL_BLOCK = 128

_SCAN_FLOATS = 1024
"""How much of a scan's state one program holds. It has one warp, so that no row's sums wait for others."""


class LayerStates(NamedTuple):
    """A view of one layer's state in every page."""

    floats: tl.tensor
    page_stride: tl.constexpr


class TritonStatePool(TritonPool):
    def reserve(self, floats: int) -> int:
        """Add a layer's state to every page. Returns its offset, for `layer`."""
        offset = self.page_bytes // torch.float32.itemsize
        self.page_bytes += floats * torch.float32.itemsize
        return offset

    def layer(self, offset: int) -> LayerStates:
        floats = self.memory.view(torch.float32)
        return LayerStates(floats[:, offset:], tl.constexpr(floats.shape[1]))


@dataclass(frozen=True)
class TritonConvolution:
    """Its state is the inputs before the current one, as taps by channels, the oldest first."""

    weight: Tensor
    """Taps by channels."""
    bias: Tensor | None
    activation: Activation

    @property
    def state_floats(self) -> int:
        # With one tap it has no state, but a step lists its chunks only if the pool is in use.
        return self.weight[1:].numel() or 1

    def __call__(self, states: LayerStates, bucket: Bucket, chunks: ChunkArrays, rows: Tensor) -> Tensor:
        (taps, channels), out = self.weight.shape, torch.zeros_like(rows)
        grid = (triton.cdiv(channels, _CHANNEL_BLOCK), bucket.chunk_programs)
        sizes = channels, taps, triton.next_power_of_2(taps), _CHANNEL_BLOCK
        arguments = rows, self.weight, self.bias, out, states, chunks, self.activation.name, *sizes
        launch(_convolve, grid, *arguments, warps=1)
        return out


@triton.jit
def _convolve(
    rows: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    states: LayerStates,
    chunks: ChunkArrays,
    activation: tl.constexpr,
    channels: tl.constexpr,
    taps: tl.constexpr,
    padded_taps: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """The window of inputs is a ring buffer: its rows stay in place, and `tap` says which tap each meets."""
    channel = tl.program_id(0) * block + tl.arange(0, block)
    live = channel < channels
    for chunk in range(tl.program_id(1), tl.load(chunks.chunk_count), tl.num_programs(1)):
        tap = tl.arange(0, padded_taps)[:, None]
        window = _load_state(states, chunks, chunk, tap * channels + channel, live & (tap < taps - 1))
        for row in range(tl.load(chunks.first_rows + chunk), tl.load(chunks.first_rows + chunk + 1)):
            indices = tl.cast(row, tl.int64) * channels + channel
            window = tl.where(tap == taps - 1, tl.load(rows + indices, live, 0.0).to(tl.float32), window)
            weights = tl.load(weight + tap * channels + channel, live & (tap < taps), 0.0)
            sums = tl.sum(window * weights, 0)
            if bias is not None:
                sums += tl.load(bias + channel, live, 0.0)
            tl.store(out + indices, activate(sums, activation), live)
            tap = (tap + padded_taps - 1) % padded_taps
            _save_state(states, chunks, row, tap * channels + channel, window, live & (tap < taps - 1))


class ScanParams(NamedTuple):
    key_heads: tl.constexpr
    value_heads: tl.constexpr
    key_size: tl.constexpr
    value_size: tl.constexpr
    is_delta_rule: tl.constexpr
    min_step: tl.constexpr
    max_step: tl.constexpr


@dataclass(frozen=True)
class TritonScan:
    """Its state is heads by values by keys, so that each program's part is contiguous."""

    shape: Scan
    weights: ScanWeights

    @property
    def state_floats(self) -> int:
        return self.shape.value_heads * self.shape.value_size * self.shape.key_size

    def __call__(
        self, states: LayerStates, bucket: Bucket, chunks: ChunkArrays, rows: Tensor, gates: Tensor
    ) -> Tensor:
        shape = self.shape
        sizes = shape.key_heads, shape.value_heads, shape.key_size, shape.value_size
        config = ScanParams(*map(tl.constexpr, (*sizes, shape.is_delta_rule, *map(float, shape.step_limits))))
        padded_keys = triton.next_power_of_2(shape.key_size)
        block = min(triton.next_power_of_2(shape.value_size), triton.cdiv(_SCAN_FLOATS, padded_keys))
        out = rows.new_zeros(len(rows), shape.value_heads * shape.value_size)
        grid = (shape.value_heads, triton.cdiv(shape.value_size, block), bucket.chunk_programs)
        arguments = rows, gates, self.weights, out, states, chunks, config, padded_keys, block
        launch(_scan, grid, *arguments, warps=1)
        return out


@triton.jit
def _scan(
    rows: tl.tensor,
    gates: tl.tensor,
    weights: ScanWeights,
    out: tl.tensor,
    states: LayerStates,
    chunks: ChunkArrays,
    config: ScanParams,
    padded_keys: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Run the recurrence for `block` of one head's values, which are independent of its other values."""
    keys_width: tl.constexpr = config.key_heads * config.key_size
    values_width: tl.constexpr = config.value_heads * config.value_size
    gates_width: tl.constexpr = config.value_heads * (2 if config.is_delta_rule else 1)
    head = tl.program_id(0)
    key_dimension = tl.arange(0, padded_keys)
    value_dimension = tl.program_id(1) * block + tl.arange(0, block)
    is_key, is_value = key_dimension < config.key_size, value_dimension < config.value_size
    key_column = head // (config.value_heads // config.key_heads) * config.key_size + key_dimension
    value_column = head * config.value_size + value_dimension
    indices = value_column[:, None] * config.key_size + key_dimension[None, :]
    inside = is_value[:, None] & is_key[None, :]
    decay_rate, step_bias = tl.load(weights.decay_rates + head), tl.load(weights.step_bias + head)
    skip = tl.load(weights.skips + head)
    for chunk in range(tl.program_id(2), tl.load(chunks.chunk_count), tl.num_programs(2)):
        state = _load_state(states, chunks, chunk, indices, inside)
        for number in range(tl.load(chunks.first_rows + chunk), tl.load(chunks.first_rows + chunk + 1)):
            row = tl.cast(number, tl.int64)
            source, gate = rows + row * (2 * keys_width + values_width), gates + row * gates_width + head
            query = tl.load(source + key_column, is_key, 0.0).to(tl.float32)
            key = tl.load(source + keys_width + key_column, is_key, 0.0).to(tl.float32)
            value = tl.load(source + 2 * keys_width + value_column, is_value, 0.0).to(tl.float32)
            step = _step_size(tl.load(gate).to(tl.float32) + step_bias, config)
            state *= tl.exp(-decay_rate * step)
            if config.is_delta_rule:
                query, key = _unit_length(query) * config.key_size**-0.5, _unit_length(key)
                strength = tl.sigmoid(tl.load(gate + config.value_heads).to(tl.float32))
                written = strength * (value - tl.sum(state * key[None, :], 1))
            else:
                written = step * value
            state += written[:, None] * key[None, :]
            output = tl.sum(state * query[None, :], 1) + skip * value
            tl.store(out + row * values_width + value_column, output, is_value)
            _save_state(states, chunks, row, indices, state, inside)


@triton.jit
def _step_size(gate: tl.tensor, config: ScanParams) -> tl.tensor:
    softplus = tl.maximum(gate, 0.0) + tl.log(1 + tl.exp(-tl.abs(gate)))
    return tl.clamp(softplus, config.min_step, config.max_step, tl.PropagateNan.ALL)


@triton.jit
def _unit_length(head: tl.tensor) -> tl.tensor:
    return head * tl.rsqrt(tl.sum(head * head, 0) + _L2_NORM_EPSILON)


@triton.jit
def _load_state(
    states: LayerStates, chunks: ChunkArrays, chunk: tl.tensor, indices: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    page = tl.load(chunks.states + chunk).to(tl.int64)
    state = tl.full(indices.shape, 0.0, tl.float32)
    if page >= 0:
        state = tl.load(states.floats + page * states.page_stride + indices, inside, 0.0)
    # Every thread must have read the page before any overwrites it.
    tl.debug_barrier()
    return state


@triton.jit
def _save_state(
    states: LayerStates,
    chunks: ChunkArrays,
    row: tl.tensor,
    indices: tl.tensor,
    state: tl.tensor,
    inside: tl.tensor,
) -> None:
    page = tl.load(chunks.saves + row).to(tl.int64)
    if page >= 0:
        tl.store(states.floats + page * states.page_stride + indices, state, inside)
