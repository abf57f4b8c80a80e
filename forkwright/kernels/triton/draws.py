"""Draws tokens on the device, as `reference_sampling` states. Nothing here waits for the device."""

import math
from collections.abc import Collection, Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from forkwright.kernels.triton.launch import launch
from forkwright.kernels.triton.transfers import upload, within
from forkwright.protocol.errors import EngineError
from forkwright.protocol.step import TokenSamplingParams

_LARGEST = 1e30
"""Penalties and biases saturate here, so that an allowed token never ties with a masked one."""

_BLOCK = 1024


def draw_tokens(logits: Tensor, draws: Sequence[TokenSamplingParams]) -> Tensor:
    """A token for each row, or -1 where the mask is empty or allows a logit that is not a number."""
    count, size = logits.shape
    scores = _masked(logits, draws)
    _penalize(scores, draws)
    _bias(scores, draws)
    peaks = scores.amax(1)
    settings = [
        (
            min(1 / max(draw.temperature, 1 / _LARGEST), _LARGEST),
            draw.min_p,
            draw.temperature == 0,
            draw.top_p,
        )
        for draw in draws
    ]
    rates = upload(np.array(settings, np.float32), logits.device)
    truncates = any(draw.temperature and (0 < draw.top_k < size or draw.top_p < 1) for draw in draws)
    floors = _lowest_kept(scores, rates, draws) if truncates else torch.full_like(peaks, -math.inf)
    keys = upload(np.array([draw.key % 2**64 for draw in draws], np.uint64).view(np.int64), logits.device)
    leaders = keys.new_empty(count, triton.cdiv(size, _BLOCK))
    launch(_race, tuple(leaders.shape), scores, peaks, floors, rates, keys, leaders, size, _BLOCK)
    return ~leaders.amax(1).int()


def flat_places(tokens: Sequence[Collection[int]], size: int) -> NDArray[np.int64]:
    """Where each row's tokens are in the flattened logits."""
    rows = [
        within(np.fromiter(some, np.int64), size, "token") + row * size for row, some in enumerate(tokens)
    ]
    return np.concatenate(rows)


def _masked(logits: Tensor, draws: Sequence[TokenSamplingParams]) -> Tensor:
    count, size = logits.shape
    words = triton.cdiv(size, 32)
    # First comes where each row's mask starts. Then come the masks, of which the first allows everything.
    parts = [np.full(count, count, np.int32), np.full(words, -1, np.int32)]
    for row, mask in enumerate(draw.mask for draw in draws):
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
    """An allowed logit that is infinite becomes NaN, which then spoils its row's maximum."""
    row = tl.program_id(0).to(tl.int64)
    tokens = tl.program_id(1) * block + tl.arange(0, block)
    inside = tokens < size
    words = tl.load(masks + tl.load(masks + row) + tokens // 32, inside, 0)
    numbers = tl.load(logits + row * size + tokens, inside, 0.0).to(tl.float32)
    numbers = tl.where(tl.abs(numbers) < float("inf"), numbers, float("nan"))
    allowed = ((words >> (tokens % 32)) & 1) != 0
    tl.store(scores + row * size + tokens, tl.where(allowed, numbers, float("-inf")), inside)


def _penalize(scores: Tensor, draws: Sequence[TokenSamplingParams]) -> None:
    if any(draw.repeated for draw in draws):
        places = upload(flat_places([draw.repeated for draw in draws], scores.shape[1]), scores.device)
        each = np.clip([draw.repetition_penalty for draw in draws], 1 / _LARGEST, _LARGEST).astype(np.float32)
        penalties = upload(each.repeat([len(draw.repeated) for draw in draws]), scores.device)
        old = scores.take(places)
        _replace(scores, places, old, torch.where(old > 0, old / penalties, old * penalties))


def _bias(scores: Tensor, draws: Sequence[TokenSamplingParams]) -> None:
    if any(draw.bias for draw in draws):
        places = upload(flat_places([draw.bias for draw in draws], scores.shape[1]), scores.device)
        biases = np.clip([bias for draw in draws for bias in draw.bias.values()], -2 * _LARGEST, 2 * _LARGEST)
        old = scores.take(places)
        _replace(scores, places, old, old + upload(biases.astype(np.float32), scores.device))


def _replace(scores: Tensor, places: Tensor, old: Tensor, new: Tensor) -> None:
    scores.view(-1).index_copy_(0, places, new.clamp(-_LARGEST, _LARGEST).where(old > -math.inf, old))


def _lowest_kept(scores: Tensor, settings: Tensor, draws: Sequence[TokenSamplingParams]) -> Tensor:
    """The lowest score that top-k and then top-p keep. Tokens that tie stay or go together."""
    size, rates, top_p = scores.shape[1], settings[:, :1], settings[:, 3:]
    last_ranks = [[draw.top_k - 1 if 0 < draw.top_k < size else size - 1] for draw in draws]
    ranked = scores.sort(descending=True).values
    by_count = ranked.gather(1, upload(np.array(last_ranks, np.int64), scores.device))
    weights = ((ranked - ranked[:, :1]) * rates).exp_().nan_to_num_(0).masked_fill_(ranked < by_count, 0)
    mass = weights.cumsum(1)
    ranks = torch.searchsorted(mass, top_p * mass[:, -1:]).clamp_(max=size - 1)
    return ranked.gather(1, ranks).maximum(by_count).where(top_p < 1, by_count)


@triton.jit
def _race(
    scores: tl.tensor,
    peaks: tl.tensor,
    floors: tl.tensor,
    settings: tl.tensor,
    keys: tl.tensor,
    leaders: tl.tensor,
    size: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Writes each block's best pace above its token's complement, so the largest word names the winner."""
    row = tl.program_id(0).to(tl.int64)
    tokens = tl.program_id(1) * block + tl.arange(0, block)
    score = tl.load(scores + row * size + tokens, tokens < size, float("-inf"))
    peak = tl.load(peaks + row)
    weights = tl.exp((score - peak) * tl.load(settings + 4 * row))
    is_greedy = tl.load(settings + 4 * row + 2) != 0
    floor = tl.where(is_greedy, peak, tl.load(floors + row))
    kept = (score > float("-inf")) & (score >= floor) & (weights >= tl.load(settings + 4 * row + 1))
    paces = tl.where(is_greedy, 1.0, weights / _distances(tl.load(keys + row), tokens))
    # Floats that are not negative are in the order of their bits.
    words = (paces.to(tl.int32, bitcast=True).to(tl.int64) << 32) | (~tokens).to(tl.uint32).to(tl.int64)
    tl.store(leaders + row * tl.num_programs(1) + tl.program_id(1), tl.max(tl.where(kept, words, 0), 0))


@triton.jit
def _distances(key: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """An exponential variate for each token, from the SplitMix64 stream that `key` seeds."""
    bits = (tokens + 1).to(tl.uint64) * 0x9E3779B97F4A7C15 + key.to(tl.uint64, bitcast=True)
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    high = (bits >> 32).to(tl.uint32)
    uniform = (high.to(tl.float32) + 0.5) * 2.0**-32
    rest = ((high ^ 0xFFFFFFFF).to(tl.float32) + 0.5) * 2.0**-32
    # Short distances are the ones that win, and there the logarithm of a float32 near one is too coarse.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform * (1 / 4 + uniform / 5))))
    return tl.where(uniform < 1 / 16, series, -tl.log(rest))
