"""A KV pool on the GPU, and the kernels that write to it: page copies, and RoPE with the KV store.

A page is contiguous, so that it moves to or from the host in one copy. For each layer it holds the key heads
and then the value heads, each as slots by dimensions. An eight-bit page ends with a scale for each slot of
each head.

FP8 is E4M3, converted with integer operations: sm_80 has no such type, and gfx942's is a different one.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from forkwright.kernels.interface import Attention, CacheShape
from forkwright.kernels.triton.inputs import AttentionArrays
from forkwright.kernels.triton.launch import launch, tile_height
from forkwright.protocol.step import PAGE_TOKENS

SLOTS = tl.constexpr(PAGE_TOKENS)

_STORAGE = {"int8": torch.int8, "fp8": torch.uint8}
_COPY_BLOCK = 4096


class TritonLayerPages(NamedTuple):
    """A view of one layer in every page. The strides are between pages."""

    entries: tl.tensor
    scales: tl.tensor
    entry_stride: tl.constexpr
    scale_stride: tl.constexpr
    kv_heads: tl.constexpr
    head_size: tl.constexpr
    padded_size: tl.constexpr


class TritonPool:
    """One cache group's memory, as bytes, with a row for each page."""

    def __init__(self, page_bytes: int = 0) -> None:
        self.page_bytes = page_bytes
        self.memory = torch.empty(0)

    def allocate(self, page_count: int, device: torch.device) -> None:
        self.memory = torch.empty(page_count, self.page_bytes, dtype=torch.uint8, device=device)


class TritonPagePool(TritonPool):
    def __init__(self, shape: CacheShape, dtype: torch.dtype, kv_cache_dtype: str | None) -> None:
        self._shape = shape
        self._storage = _STORAGE[kv_cache_dtype] if kv_cache_dtype else dtype
        self._layer_slots = 2 * shape.kv_heads * PAGE_TOKENS
        self._entry_bytes = shape.layers * self._layer_slots * shape.head_size * self._storage.itemsize
        super().__init__(self._entry_bytes + (4 * shape.layers * self._layer_slots if kv_cache_dtype else 0))

    def layer(self, index: int) -> TritonLayerPages:
        size, first_slot = self._shape.head_size, index * self._layer_slots
        entries = self.memory.view(self._storage)[:, first_slot * size :]
        scales = self.memory.view(torch.float32)
        if self._storage.itemsize == 1:
            scales = scales[:, self._entry_bytes // 4 + first_slot :]
        # `tl.dot` needs at least 16 columns.
        padded_size = max(triton.next_power_of_2(size), 16)
        sizes = (entries.stride(0), scales.stride(0), self._shape.kv_heads, size, padded_size)
        return TritonLayerPages(entries, scales, *map(tl.constexpr, sizes))

    def copy(self, pairs: Tensor) -> None:
        words = self.memory.view(torch.int32)
        grid = (len(pairs), triton.cdiv(words.shape[1], _COPY_BLOCK))
        launch(_copy_pages, grid, words, pairs, words.shape[1], _COPY_BLOCK)


@triton.jit
def _copy_pages(words: tl.tensor, pairs: tl.tensor, page_words: tl.constexpr, block: tl.constexpr) -> None:
    source = tl.load(pairs + 2 * tl.program_id(0)).to(tl.int64)
    destination = tl.load(pairs + 2 * tl.program_id(0) + 1).to(tl.int64)
    columns = tl.program_id(1) * block + tl.arange(0, block)
    inside = columns < page_words
    tl.store(
        words + destination * page_words + columns,
        tl.load(words + source * page_words + columns, inside),
        inside,
    )


class RotationParams(NamedTuple):
    heads: tl.constexpr
    all_heads: tl.constexpr
    """The query heads, and the key and value heads if the layer stores any."""
    half: tl.constexpr
    """Half of the dimensions that are rotated."""
    scaling_beta: tl.constexpr
    scaling_interval: tl.constexpr


def rotate_and_store(
    projected: Tensor, cos_sin: Tensor, attention: Attention, pages: TritonLayerPages, step: AttentionArrays
) -> Tensor:
    """Apply RoPE, store keys and values at the step's slots, and return the queries.

    A slot is `page * PAGE_TOKENS + offset`, or negative for a padding row.
    """
    all_heads = attention.heads + 2 * pages.kv_heads.value * attention.stores
    settings = attention.heads, all_heads, cos_sin.shape[1] // 2, *(attention.query_scaling or (0, 1))
    queries = projected.new_empty(len(projected), attention.heads * pages.head_size.value)
    count, height = len(projected) * all_heads, tile_height(pages.padded_size.value)
    config, grid = RotationParams(*map(tl.constexpr, settings)), (triton.cdiv(count, height),)
    launch(_rotate_and_store, grid, projected, cos_sin, step, pages, queries, count, config, height)
    return queries


@triton.jit(do_not_specialize=["count"])
def _rotate_and_store(
    projected: tl.tensor,
    cos_sin: tl.tensor,
    step: AttentionArrays,
    pages: TritonLayerPages,
    queries: tl.tensor,
    count: tl.tensor,
    config: RotationParams,
    height: tl.constexpr,
) -> None:
    """A program takes `height` of the `count` heads of all rows."""
    size: tl.constexpr = pages.head_size
    half: tl.constexpr = config.half
    number = tl.program_id(0) * height + tl.arange(0, height)[:, None]
    row, head = (number // config.all_heads).to(tl.int64), number % config.all_heads
    dimension = tl.arange(0, pages.padded_size)[None, :]
    live = number < count
    inside = live & (dimension < size)

    source = projected + number.to(tl.int64) * size
    entries = tl.load(source + dimension, inside, 0.0).to(tl.float32)
    if half > 0:
        rotates = live & (head < config.heads + pages.kv_heads) & (dimension < 2 * half)
        partner = tl.load(source + (dimension + half) % (2 * half), rotates, 0.0).to(tl.float32)
        cosines = cos_sin + row * (2 * half) + dimension % half
        sine = tl.load(cosines + half, rotates, 0.0)
        entries = entries * tl.load(cosines, rotates, 1.0) + tl.where(dimension < half, -sine, sine) * partner

    if config.all_heads > config.heads:
        slot = tl.load(step.slots + row, live, -1)
        entry = (head - config.heads) * SLOTS + slot % SLOTS
        _store_entries(pages, slot // SLOTS, entry, entries, (head >= config.heads) & (slot >= 0))
    if config.scaling_beta != 0:
        intervals = tl.load(step.positions + row, live, 0) // config.scaling_interval
        entries *= 1 + config.scaling_beta * tl.log(1 + intervals.to(tl.float32))
    target = queries + (row * config.heads + head) * size + dimension
    tl.store(target, entries, inside & (head < config.heads))


@triton.jit
def _store_entries(
    pages: TritonLayerPages, page: tl.tensor, entry: tl.tensor, entries: tl.tensor, mask: tl.tensor
) -> None:
    """Store keys or values. `entry` is `head * SLOTS + slot`. It, `page` and `mask` are column vectors."""
    storage: tl.constexpr = pages.entries.dtype.element_ty
    page = page.to(tl.int64)
    if storage.is_int():
        # The sum makes the scale NaN if any entry is, which a maximum does not.
        peak = tl.maximum(tl.max(tl.abs(entries), 1), 1e-20) + tl.sum(entries * 0.0, 1)
        scale = peak[:, None] / (127.0 if storage == tl.int8 else 1.75)
        tl.store(pages.scales + page * pages.scale_stride + entry, scale, mask)
        entries = tl.floor(entries / scale + 0.5) if storage == tl.int8 else _to_fp8(entries / scale)
    dimension = tl.arange(0, pages.padded_size)[None, :]
    target = pages.entries + page * pages.entry_stride + entry * pages.head_size + dimension
    tl.store(target, entries.to(storage), mask & (dimension < pages.head_size))


@triton.jit
def load_entries(
    pages: TritonLayerPages, page: tl.tensor, entry: tl.tensor, mask: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    """Load keys or values, entries by dimensions. Masked ones are zeros, since a stale slot may hold NaN."""
    storage: tl.constexpr = pages.entries.dtype.element_ty
    page = page.to(tl.int64)
    dimension = tl.arange(0, pages.padded_size)[None, :]
    source = pages.entries + (page * pages.entry_stride + entry * pages.head_size)[:, None] + dimension
    entries = tl.load(source, mask[:, None] & (dimension < pages.head_size), 0)
    if storage.is_int():
        scale = tl.load(pages.scales + page * pages.scale_stride + entry, mask, 0.0)
        numbers = entries if storage == tl.int8 else _from_fp8(entries)
        entries = (numbers.to(tl.float32) * scale[:, None]).to(dtype)
    return entries


@triton.jit
def _to_fp8(numbers: tl.tensor) -> tl.tensor:
    """Encode `256 * numbers` as E4M3.

    For magnitudes up to 1.75, that is the float16 without its top exponent bit and its last seven bits.
    """
    bits = numbers.to(tl.float16).to(tl.int16, bitcast=True).to(tl.int32)
    nearest_even = ((bits & 0x3FFF) + 0x3F + ((bits >> 7) & 1)) >> 7
    return ((bits >> 8) & 0x80) | nearest_even


@triton.jit
def _from_fp8(codes: tl.tensor) -> tl.tensor:
    bits = codes.to(tl.int8, bitcast=True).to(tl.int16) << 7
    return (bits & ~0x4000).to(tl.float16, bitcast=True)
