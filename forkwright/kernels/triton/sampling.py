"""The GPU sampler, which follows `reference_sampling`. Nothing here synchronizes with the device."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from forkwright.kernels.chunk_tables import within
from forkwright.kernels.triton.launch import launch
from forkwright.kernels.triton.transfers import upload
from forkwright.kernels.triton.truncation import SETTINGS, lowest_kept
from forkwright.protocol.errors import EngineError
from forkwright.protocol.step import TokenSamplingParams

_LARGEST = 1e30
"""Penalties and biases saturate here, so that an allowed token never ties with a masked one."""

_BLOCK = 1024


def sample_tokens(logits: Tensor, params: Sequence[TokenSamplingParams]) -> Tensor:
    """Sample a token per row. It is -1 where the mask is empty or allows a logit that is not finite."""
    count, size = logits.shape
    scores = _masked(logits, params)
    _penalize(scores, params)
    _bias(scores, params)
    peaks = scores.amax(1)
    settings = [
        (
            min(1 / max(each.temperature, 1 / _LARGEST), _LARGEST),
            each.min_p,
            each.temperature == 0,
            each.top_p if each.temperature else 1,
            each.top_k if each.temperature and 0 < each.top_k < size else 0,
        )
        for each in params
    ]
    rates = upload(np.array(settings, np.float32), logits.device)
    truncates = any(each.temperature and (0 < each.top_k < size or each.top_p < 1) for each in params)
    thresholds = lowest_kept(scores, peaks, rates) if truncates else torch.full_like(peaks, -math.inf)
    keys = upload(np.array([each.key % 2**64 for each in params], np.uint64).view(np.int64), logits.device)
    block_best = keys.new_empty(count, triton.cdiv(size, _BLOCK))
    launch(
        _gumbel_max, tuple(block_best.shape), scores, peaks, thresholds, rates, keys, block_best, size, _BLOCK
    )
    return ~block_best.amax(1).int()


def flat_indices(tokens: Sequence[Sequence[int] | NDArray[np.int64]], size: int) -> NDArray[np.int64]:
    """The indices of each row's `tokens` in the flattened logits, which have `size` columns."""
    rows = {row: np.asarray(own, np.int64) for row, own in enumerate(tokens) if len(own)}
    starts = np.repeat(np.fromiter(rows, np.int64) * size, [len(own) for own in rows.values()])
    starts += within(np.concatenate([starts[:0], *rows.values()]), size, "token")
    return starts


def _masked(logits: Tensor, params: Sequence[TokenSamplingParams]) -> Tensor:
    count, size = logits.shape
    words = triton.cdiv(size, 32)
    # One upload holds each row's mask offset, then a mask that allows everything, then the rows' masks.
    parts = [np.full(count, count, np.int32), np.full(words, -1, np.int32)]
    for row, mask in enumerate(each.mask for each in params):
        if mask is not None:
            if mask.dtype != np.int32 or mask.ndim != 1 or len(mask) < words:
                raise EngineError(f"A mask must be {words} int32 words, not {mask.dtype}{list(mask.shape)}")
            parts[0][row] = count + (len(parts) - 1) * words
            parts.append(mask[:words])
    scores = torch.empty_like(logits, dtype=torch.float32)
    masks = upload(np.concatenate(parts), logits.device)
    launch(_apply_masks, (count, triton.cdiv(size, _BLOCK)), logits, masks, scores, size, _BLOCK)
    return scores


@triton.jit
def _apply_masks(
    logits: tl.tensor, masks: tl.tensor, scores: tl.tensor, size: tl.constexpr, block: tl.constexpr
) -> None:
    """Set masked logits to minus infinity. An allowed infinite one becomes NaN, which fails its row."""
    row = tl.program_id(0).to(tl.int64)
    tokens = tl.program_id(1) * block + tl.arange(0, block)
    inside = tokens < size
    words = tl.load(masks + tl.load(masks + row) + tokens // 32, inside, 0)
    numbers = tl.load(logits + row * size + tokens, inside, 0.0).to(tl.float32)
    numbers = tl.where(tl.abs(numbers) < float("inf"), numbers, float("nan"))
    allowed = ((words >> (tokens % 32)) & 1) != 0
    tl.store(scores + row * size + tokens, tl.where(allowed, numbers, float("-inf")), inside)


def _penalize(scores: Tensor, params: Sequence[TokenSamplingParams]) -> None:
    if any(each.repeated for each in params):
        indices = upload(flat_indices([each.repeated for each in params], scores.shape[1]), scores.device)
        clipped = np.clip([each.repetition_penalty for each in params], 1 / _LARGEST, _LARGEST).astype(
            np.float32
        )
        penalties = upload(clipped.repeat([len(each.repeated) for each in params]), scores.device)
        old = scores.take(indices)
        _replace(scores, indices, old, torch.where(old > 0, old / penalties, old * penalties))


def _bias(scores: Tensor, params: Sequence[TokenSamplingParams]) -> None:
    if any(each.bias for each in params):
        indices = upload(flat_indices([each.bias.tokens for each in params], scores.shape[1]), scores.device)
        biases = np.clip(np.concatenate([each.bias.values for each in params]), -2 * _LARGEST, 2 * _LARGEST)
        old = scores.take(indices)
        _replace(scores, indices, old, old + upload(biases.astype(np.float32), scores.device))


def _replace(scores: Tensor, indices: Tensor, old: Tensor, new: Tensor) -> None:
    scores.view(-1).index_copy_(0, indices, new.clamp(-_LARGEST, _LARGEST).where(old > -math.inf, old))


@triton.jit
def _gumbel_max(
    scores: tl.tensor,
    peaks: tl.tensor,
    thresholds: tl.tensor,
    settings: tl.tensor,
    keys: tl.tensor,
    block_best: tl.tensor,
    size: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Gumbel-max sampling: find each block's largest ratio of weight to exponential noise.

    The ratio is packed above the token's complement in an int64, so a maximum over blocks gives the token.
    """
    row = tl.program_id(0).to(tl.int64)
    tokens = tl.program_id(1) * block + tl.arange(0, block)
    score = tl.load(scores + row * size + tokens, tokens < size, float("-inf"))
    peak = tl.load(peaks + row)
    weights = tl.exp((score - peak) * tl.load(settings + SETTINGS * row))
    is_greedy = tl.load(settings + SETTINGS * row + 2) != 0
    threshold = tl.where(is_greedy, peak, tl.load(thresholds + row))
    kept = (
        (score > float("-inf")) & (score >= threshold) & (weights >= tl.load(settings + SETTINGS * row + 1))
    )
    ratios = tl.where(is_greedy, 1.0, weights / _exponential_noise(tl.load(keys + row), tokens))
    # Non-negative floats sort in the same order as their bit patterns.
    words = (ratios.to(tl.int32, bitcast=True).to(tl.int64) << 32) | (~tokens).to(tl.uint32).to(tl.int64)
    tl.store(block_best + row * tl.num_programs(1) + tl.program_id(1), tl.max(tl.where(kept, words, 0), 0))


@triton.jit
def _exponential_noise(key: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """An exponential variate for each token, from the SplitMix64 stream that `key` seeds."""
    bits = (tokens + 1).to(tl.uint64) * 0x9E3779B97F4A7C15 + key.to(tl.uint64, bitcast=True)
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    high = (bits >> 32).to(tl.uint32)
    uniform = (high.to(tl.float32) + 0.5) * 2.0**-32
    rest = ((high ^ 0xFFFFFFFF).to(tl.float32) + 0.5) * 2.0**-32
    # Small variates decide the sample, and for them a float32 logarithm near one is too coarse.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform * (1 / 4 + uniform / 5))))
    return tl.where(uniform < 1 / 16, series, -tl.log(rest))
