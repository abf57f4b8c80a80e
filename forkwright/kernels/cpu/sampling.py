"""Answers from rows of logits, without sorting. `reference_sampling` states what they must be.

Top-k, top-p and min-p each keep the tokens within some gap of the best score, so each is a search for a gap.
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

_TRIAL_GAPS = (2.0, 4.0, 6.0, 8.0, 12.0, 16.0, 32.0, 4 * _LARGEST)


class Ranking(NamedTuple):
    """One unit. It orders the rows so that those which need a panel of the vocabulary come early."""

    asks: Pointer
    row_count: Pointer
    panels: int
    order: Pointer
    row_counts: Pointer


def rank_rows(job: Pointer, _first: int, _last: int, scratch: Pointer) -> None:
    """A panel is one word of a mask, so a row that only draws needs just the panels whose words are set."""
    asks, row_count, panels, order, row_counts = job[0]
    breadths = scratch
    for row in range(row_count[0]):
        needed, breadth = asks[row].needed, 0
        for panel in range(panels):
            breadth += needed[panel] != 0
        breadths[row], rank = breadth, row
        while rank > 0 and breadths[order[rank - 1]] < breadth:
            order[rank] = order[rank - 1]
            rank -= 1
        order[rank] = row
    for panel in range(panels):
        count = row_count[0]
        while count > 0 and asks[order[count - 1]].needed[panel] == 0:
            count -= 1
        row_counts[panel] = count


class Sample(NamedTuple):
    """A unit is a row of `logits`, which belongs to the question that `order` names."""

    logits: Grid
    vocabulary_size: int
    asks: Pointer
    order: Pointer


class _Candidates(NamedTuple):
    """Tokens in ascending order, with their gaps below the best score. Infinite gaps fill the last vector."""

    gaps: Pointer
    tokens: Pointer
    length: int


def scratch_floats(vocabulary_size: int) -> int:
    return 2 * (vocabulary_size + 2 * PANEL)


def sample(job: Pointer, first: int, last: int, scratch: Pointer) -> None:
    rows, size, asks, order = job[0]
    for row in range(first, last):
        ask, logits = asks[order[row]], row_of(rows, row)
        for padding in range(size, size + -size % PANEL):
            logits[padding] = -math.inf
        token = _draw(ask, logits, size, scratch) if ask.draws else -1
        ask.reply[0] = token
        if ask.normalizes:
            _report_logprobs(ask, logits, size, token)


@compiled
def _report_logprobs(ask: RequestRecord, logits: Pointer, size: int, token: int) -> None:
    peak, weights = _highest(logits, size), splat(0.0)
    for start in range(0, size, LANES):
        weights += exp2((load(logits + start) - peak) * LOG2_E)
    normalizer = peak + math.log(np.float64(total(weights)))
    if token >= 0:
        ask.reply[1] = logits[token] - normalizer
    for index in range(ask.targets.length):
        ask.targets.start[index] = logits[int(ask.targets.start[index])] - normalizer
    if ask.top_tokens.length:
        _find_best(logits, size, ask.top_tokens, ask.top_logprobs.start)
        for index in range(ask.top_tokens.length):
            ask.top_logprobs.start[index] -= normalizer


@compiled
def _highest(scores: Pointer, size: int) -> float:
    peaks = splat(-math.inf)
    for start in range(0, size, LANES):
        peaks = maximum(load(scores + start), peaks)
    peak: float = largest(peaks)
    return peak


@compiled
def _find_best(logits: Pointer, size: int, tokens: Numbers, scores: Pointer) -> None:
    """Insert into a short sorted list, which starts as minus infinity. Few vectors have anything for it."""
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
def _draw(ask: RequestRecord, logits: Pointer, size: int, scratch: Pointer) -> int:
    scores, tokens = scratch, scratch + (size + 2 * PANEL)
    if not _copy_allowed(logits, size, ask.mask, scores):
        return -1
    _adjust(ask, scores)
    peak = _highest(scores, size)
    if peak == -math.inf:
        return -1
    for start in range(0, size, LANES):
        store(scores + start, peak - load(scores + start))
        store(tokens + start, lane_numbers() + start)
    candidates = _Candidates(scores, tokens, size)
    if ask.temperature == 0:
        return int(_keep(candidates, 0.0).tokens[0])
    rate = min(LOG2_E / ask.temperature, _LARGEST)
    if 0 < ask.top_k < size:
        candidates = _keep_mass(candidates, 0.0, float(ask.top_k))
    if ask.top_p < 1:
        candidates = _keep_mass(candidates, rate, ask.top_p * _mass(candidates, rate, _TRIAL_GAPS[-1]))
    if ask.min_p > 0:
        candidates = _keep(candidates, min(_TRIAL_GAPS[-1], -math.log2(ask.min_p) / max(rate, 1 / _LARGEST)))
    return _race(candidates, rate, ask.key)


@compiled
def _copy_allowed(logits: Pointer, size: int, mask: Pointer, scores: Pointer) -> bool:
    """Masked logits may not have been computed. Returns whether the others are all finite."""
    poison = splat(0.0)
    for start in range(0, size, LANES):
        allowed = lanes_of_bits(mask[start // PANEL] >> start % PANEL)
        if start + LANES > size:
            allowed = allowed & (lane_numbers() <= size - 1 - start)
        store(scores + start, where(allowed, load(logits + start), -math.inf))
        poison += where(allowed, load(logits + start), 0.0) * 0.0
    return bool(total(poison) == 0)


@compiled
def _adjust(ask: RequestRecord, scores: Pointer) -> None:
    for index in range(ask.repeated.length):
        token = int(ask.repeated.start[index])
        score, penalty = scores[token], ask.repetition_penalty
        _replace(scores + token, score / penalty if score > 0 else score * penalty)
    for index in range(ask.biased.length):
        token = int(ask.biased.start[index])
        _replace(scores + token, scores[token] + ask.biases.start[index])


@compiled
def _replace(score: Pointer, replacement: float) -> None:
    if score[0] > -math.inf:
        score[0] = min(max(replacement, -_LARGEST), _LARGEST)


@compiled
def _mass(candidates: _Candidates, rate: float, gap: float) -> float:
    """The weight of the candidates within `gap`. At a rate of zero, that is how many there are."""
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
    """Keep the best candidates that together weigh `mass`: thin them out roughly, then bisect the rest."""
    # Floats that are not negative are in the order of their bits.
    too_narrow, enough = -1, 0
    for gap in _TRIAL_GAPS:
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
def _race(candidates: _Candidates, rate: float, key: int) -> int:
    """Tokens run exponentially distributed distances, each at the speed of its weight. First home wins."""
    winner, best = -1, 0.0
    weights = candidates.gaps
    for start in range(0, candidates.length, LANES):
        store(weights + start, exp2(load(candidates.gaps + start) * -rate))
        # A distance is never less than its uniform variate, so most tokens lose without a logarithm.
        if any_lane(load(weights + start) > best * 2.0**-33):
            for index in range(start, min(start + LANES, candidates.length)):
                token = int(candidates.tokens[index])
                uniform = _uniform(key, token)
                if weights[index] > best * uniform:
                    pace = weights[index] / -math.log1p(-uniform)
                    if pace > best:
                        winner, best = token, pace
    return winner


@compiled
def _uniform(key: int, token: int) -> float:
    """The token's own number in the SplitMix64 stream that `key` seeds, strictly between 0 and 1."""
    bits = np.uint64(token + 1) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (float(bits >> np.uint64(32)) + 0.5) * 2.0**-32
