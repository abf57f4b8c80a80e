"""The CPU sampler: tokens and log-probabilities from logits. `reference_sampling` is its specification.

Top-k, top-p and min-p each keep the tokens whose score is within some gap of the best. The sampler searches
for that gap instead of sorting.
"""

import math
from typing import NamedTuple

import numpy as np

from forkwright.kernels.cpu.compiler import compiled, inlined
from forkwright.kernels.cpu.emit import LANES
from forkwright.kernels.cpu.layouts import PANEL
from forkwright.kernels.cpu.memory import Grid, Pointer
from forkwright.kernels.cpu.requests import Numbers, RequestRecord
from forkwright.kernels.cpu.rowwise import row_of
from forkwright.kernels.cpu.vectors import (
    LOG2_E,
    any_lane,
    exp2,
    lane_numbers,
    lanes_of_bits,
    largest,
    load,
    maximum,
    splat,
    store,
    total,
    where,
)

_LARGEST = 1e30
"""Penalties and biases saturate here, so that an allowed token never ties with a masked one."""

_COARSE_GAPS = (2.0, 4.0, 6.0, 8.0, 12.0, 16.0, 32.0, 4 * _LARGEST)


class Ranking(NamedTuple):
    """Arguments of `rank_rows`, which is a single work item."""

    requests: Pointer
    row_count: Pointer
    panels: int
    order: Pointer
    row_counts: Pointer


def rank_rows(job: Pointer, _first: int, _last: int, scratch: Pointer) -> None:
    """Sort rows by how many vocabulary panels they need, and count the leading rows that need each panel.

    A panel corresponds to one word of a mask. A row without log-probabilities needs only the panels whose
    words are nonzero, so the LM head can skip the rest.
    """
    requests, row_count, panels, order, row_counts = job[0]
    panel_counts = scratch
    for row in range(row_count[0]):
        needed, panel_count = requests[row].needed, 0
        for panel in range(panels):
            panel_count += needed[panel] != 0
        panel_counts[row], rank = panel_count, row
        while rank > 0 and panel_counts[order[rank - 1]] < panel_count:
            order[rank] = order[rank - 1]
            rank -= 1
        order[rank] = row
    for panel in range(panels):
        count = row_count[0]
        while count > 0 and requests[order[count - 1]].needed[panel] == 0:
            count -= 1
        row_counts[panel] = count


class Sample(NamedTuple):
    """Arguments of `sample`. A work item is a row of `logits`, and `order` maps it to its request."""

    logits: Grid
    vocabulary_size: int
    requests: Pointer
    order: Pointer


class _Candidates(NamedTuple):
    """Token ids in ascending order, with their gaps below the best score. Padding has infinite gaps."""

    gaps: Pointer
    tokens: Pointer
    length: int


def scratch_floats(vocabulary_size: int) -> int:
    return 2 * (vocabulary_size + 2 * PANEL)


def sample(job: Pointer, first: int, last: int, scratch: Pointer) -> None:
    rows, size, requests, order = job[0]
    for row in range(first, last):
        request, logits = requests[order[row]], row_of(rows, row)
        for padding in range(size, size + -size % PANEL):
            logits[padding] = -math.inf
        token = _sample_token(request, logits, size, scratch) if request.should_sample else -1
        request.sampled[0] = token
        if request.needs_logprobs:
            _write_logprobs(request, logits, size, token)


@compiled
def _write_logprobs(request: RequestRecord, logits: Pointer, size: int, token: int) -> None:
    peak, weights = _highest(logits, size), splat(0.0)
    for start in range(0, size, LANES):
        weights += exp2((load(logits + start) - peak) * LOG2_E)
    normalizer = peak + math.log(np.float64(total(weights)))
    if token >= 0:
        request.sampled[1] = logits[token] - normalizer
    for index in range(request.targets.length):
        request.targets.start[index] = logits[int(request.targets.start[index])] - normalizer
    if request.top_tokens.length:
        _find_top_tokens(logits, size, request.top_tokens, request.top_logprobs.start)
        for index in range(request.top_tokens.length):
            request.top_logprobs.start[index] -= normalizer


@compiled
def _highest(scores: Pointer, size: int) -> float:
    peaks = splat(-math.inf)
    for start in range(0, size, LANES):
        peaks = maximum(load(scores + start), peaks)
    peak: float = largest(peaks)
    return peak


@compiled
def _find_top_tokens(logits: Pointer, size: int, tokens: Numbers, scores: Pointer) -> None:
    """Find the top tokens by insertion into `scores`, which must start as minus infinity."""
    last = tokens.length - 1
    for start in range(0, size, LANES):
        if not any_lane(load(logits + start) > scores[last]):
            continue
        for token in range(start, start + LANES):
            if logits[token] > scores[last]:
                rank = last
                while rank > 0 and scores[rank - 1] < logits[token]:
                    scores[rank], tokens.start[rank] = scores[rank - 1], tokens.start[rank - 1]
                    rank -= 1
                scores[rank], tokens.start[rank] = logits[token], token


@inlined
def _sample_token(request: RequestRecord, logits: Pointer, size: int, scratch: Pointer) -> int:
    scores, tokens = scratch, scratch + (size + 2 * PANEL)
    if not _copy_allowed(logits, size, request.mask, scores):
        return -1
    _penalize_and_bias(request, scores)
    peak = _highest(scores, size)
    if peak == -math.inf:
        return -1
    for start in range(0, size, LANES):
        store(scores + start, peak - load(scores + start))
        store(tokens + start, lane_numbers() + start)
    candidates = _Candidates(scores, tokens, size)
    if request.temperature == 0:
        return int(_keep(candidates, 0.0).tokens[0])
    rate = min(LOG2_E / request.temperature, _LARGEST)
    if 0 < request.top_k < size:
        candidates = _keep_mass(candidates, 0.0, float(request.top_k))
    if request.top_p < 1:
        candidates = _keep_mass(candidates, rate, request.top_p * _mass(candidates, rate, _COARSE_GAPS[-1]))
    if request.min_p > 0:
        candidates = _keep(
            candidates, min(_COARSE_GAPS[-1], -math.log2(request.min_p) / max(rate, 1 / _LARGEST))
        )
    return _gumbel_max(candidates, rate, request.key)


@compiled
def _copy_allowed(logits: Pointer, size: int, mask: Pointer, scores: Pointer) -> bool:
    """Copy the allowed logits, and return whether all are finite. Masked ones may be uncomputed."""
    nan_check = splat(0.0)
    for start in range(0, size, LANES):
        allowed = lanes_of_bits(mask[start // PANEL] >> start % PANEL)
        if start + LANES > size:
            allowed = allowed & (lane_numbers() <= size - 1 - start)
        store(scores + start, where(allowed, load(logits + start), -math.inf))
        nan_check += where(allowed, load(logits + start), 0.0) * 0.0
    return bool(total(nan_check) == 0)


@compiled
def _penalize_and_bias(request: RequestRecord, scores: Pointer) -> None:
    for index in range(request.repeated.length):
        token = int(request.repeated.start[index])
        score, penalty = scores[token], request.repetition_penalty
        _replace(scores + token, score / penalty if score > 0 else score * penalty)
    for index in range(request.biased.length):
        token = int(request.biased.start[index])
        _replace(scores + token, scores[token] + request.biases.start[index])


@compiled
def _replace(score: Pointer, replacement: float) -> None:
    if score[0] > -math.inf:
        score[0] = min(max(replacement, -_LARGEST), _LARGEST)


@compiled
def _mass(candidates: _Candidates, rate: float, gap: float) -> float:
    """The total weight of the candidates within `gap`. With a `rate` of zero, this counts them."""
    weights = splat(0.0)
    for start in range(0, candidates.length, LANES):
        gaps = load(candidates.gaps + start)
        if any_lane(gaps <= gap):
            weights += where(gaps <= gap, exp2(gaps * -rate), 0.0)
    return float(total(weights))


@compiled
def _keep(candidates: _Candidates, gap: float) -> _Candidates:
    gaps, tokens, length = candidates
    kept = 0
    for start in range(0, length, LANES):
        if any_lane(load(gaps + start) <= gap):
            for index in range(start, start + LANES):
                inside = gaps[index] <= np.float32(gap)
                gaps[kept], tokens[kept] = gaps[index], tokens[index]
                kept += inside
    store(gaps + kept, math.inf)
    return _Candidates(gaps, tokens, kept)


@compiled
def _keep_mass(candidates: _Candidates, rate: float, mass: float) -> _Candidates:
    """Keep the best candidates whose weights sum to `mass`, by a coarse search and then bisection."""
    # Non-negative floats sort in the same order as their bit patterns.
    too_narrow, enough = -1, 0
    for gap in _COARSE_GAPS:
        enough = int(np.float32(gap).view(np.int32))
        if _mass(candidates, rate, gap) >= mass:
            break
        too_narrow = enough
    candidates = _keep(candidates, _from_bits(enough))
    while enough - too_narrow > 1:
        middle = (too_narrow + enough) // 2
        if _mass(candidates, rate, _from_bits(middle)) >= mass:
            enough = middle
        else:
            too_narrow = middle
    return _keep(candidates, _from_bits(enough))


@compiled
def _from_bits(bits: int) -> float:
    return float(np.float64(np.int32(bits).view(np.float32)))


@compiled
def _gumbel_max(candidates: _Candidates, rate: float, key: int) -> int:
    """Sample by the Gumbel-max trick: take the largest ratio of weight to exponential noise."""
    winner, best = -1, 0.0
    weights = candidates.gaps
    for start in range(0, candidates.length, LANES):
        store(weights + start, exp2(load(candidates.gaps + start) * -rate))
        # The noise is at least its uniform variate, so most tokens are rejected without a logarithm.
        if any_lane(load(weights + start) > best * 2.0**-33):
            for index in range(start, min(start + LANES, candidates.length)):
                token = int(candidates.tokens[index])
                uniform = _uniform(key, token)
                if weights[index] > best * uniform:
                    ratio = weights[index] / -math.log1p(-uniform)
                    if ratio > best:
                        winner, best = token, ratio
    return winner


@compiled
def _uniform(key: int, token: int) -> float:
    """The number at index `token` of the SplitMix64 stream that `key` seeds, strictly between 0 and 1."""
    bits = np.uint64(token + 1) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (float(bits >> np.uint64(32)) + 0.5) * 2.0**-32
