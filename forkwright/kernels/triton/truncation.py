"""Top-k and top-p without a sort. Both keep the scores above a threshold, which a radix search finds."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from forkwright.kernels.triton.launch import launch

SETTINGS = tl.constexpr(5)
"""The floats of each row: 1 / temperature, min-p, whether it is greedy, top-p, and top-k or 0."""

_DEPTH, _WIDTH = 4, 512
"""The shape of the block of scores that a program loads at a time. Each thread sums over its depth."""

_DIGIT_BITS = tl.constexpr(4)
_DIGITS = tl.constexpr(16)
_SIGN = tl.constexpr(0x80000000)


def lowest_kept(scores: Tensor, peaks: Tensor, settings: Tensor) -> Tensor:
    """For each row, the lowest score that top-k and then top-p keep. Tokens that tie stay or go together."""
    (count, size), thresholds = scores.shape, torch.empty_like(peaks)
    launch(
        _truncate,
        (count,),
        scores,
        peaks,
        settings,
        thresholds,
        size,
        _DEPTH,
        _WIDTH,
        warps=8 if torch.version.hip else 16,
        stages=1,
    )
    return thresholds


@triton.jit
def _truncate(
    scores: tl.tensor,
    peaks: tl.tensor,
    settings: tl.tensor,
    thresholds: tl.tensor,
    size: tl.constexpr,
    depth: tl.constexpr,
    width: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    own, peak = scores + row * size, tl.load(peaks + row)
    top_p, top_k = tl.load(settings + SETTINGS * row + 3), tl.load(settings + SETTINGS * row + 4)
    lowest = tl.full([], float("-inf"), tl.float32)
    if top_k > 0:
        lowest = _search(own, lowest, peak, 0.0, top_k, False, size, depth, width)
    if top_p < 1:
        lowest = _search(
            own, lowest, peak, tl.load(settings + SETTINGS * row), top_p, True, size, depth, width
        )
    tl.store(thresholds + row, lowest)


@triton.jit
def _search(
    scores: tl.tensor,
    lowest: tl.tensor,
    peak: tl.tensor,
    rate: tl.tensor,
    wanted: tl.tensor,
    by_mass: tl.constexpr,
    size: tl.constexpr,
    depth: tl.constexpr,
    width: tl.constexpr,
) -> tl.tensor:
    """The highest threshold that keeps `wanted` tokens, or that share of the mass above `lowest`.

    Each pass over the scores tries all values of the threshold's next hexadecimal digit.
    """
    found = tl.full([], 0, tl.uint32)
    for digit in range(32 // _DIGIT_BITS):
        shift = 32 - _DIGIT_BITS * (digit + 1)
        candidates = found | (tl.arange(0, _DIGITS) << shift).to(tl.uint32)
        sums = tl.full([_DIGITS, width], 0.0, tl.float32)
        for first in range(0, size, depth * width):
            tokens = first + tl.arange(0, depth)[:, None] * width + tl.arange(0, width)[None, :]
            score = tl.load(scores + tokens, tokens < size, float("-inf"))
            weights = tl.where(tokens < size, 1.0, 0.0)
            if by_mass:
                weights = tl.where(
                    (score >= lowest) & (score > float("-inf")), tl.exp((score - peak) * rate), 0.0
                )
            sums += tl.sum(
                tl.where(_key(score)[None, :, :] >= candidates[:, None, None], weights[None, :, :], 0.0), 1
            )
        totals = tl.sum(sums, 1)
        if by_mass:  # The first pass has the whole mass, at its candidate 0.
            wanted = tl.where(digit == 0, tl.maximum(wanted * tl.max(totals, 0), 1e-30), wanted)
        found = tl.max(tl.where(totals >= wanted, candidates, found), 0)
    bits = tl.where(found >= _SIGN, found ^ _SIGN, found ^ 0xFFFFFFFF).to(tl.uint32)
    return tl.maximum(bits.to(tl.float32, bitcast=True), lowest)


@triton.jit
def _key(scores: tl.tensor) -> tl.tensor:
    """Unsigned integers in the order of the floats."""
    bits = scores.to(tl.uint32, bitcast=True)
    return tl.where(bits >= _SIGN, bits ^ 0xFFFFFFFF, bits ^ _SIGN).to(tl.uint32)
