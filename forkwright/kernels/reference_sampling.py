"""Answers from a row of logits, in plain numpy: the statement of what every sampler computes."""

import numpy as np
from numpy.typing import NDArray

from forkwright.protocol.step import LogitsRequest, SamplerOutput, TokenSamplingParams

Scores = NDArray[np.float64]

_LARGEST = 1e30
"""Penalties and biases saturate here, so that an allowed token never ties with a masked one."""


def answer_question(logits: NDArray[np.float32], request: LogitsRequest) -> SamplerOutput:
    scores = logits.astype(np.float64)
    with np.errstate(all="ignore"):
        logprobs = scores - np.logaddexp.reduce(scores)
        token = _draw(scores, request.sampling) if request.sampling else -1
    best = np.argsort(-scores, kind="stable")[: request.top].tolist() if request.top else []
    return SamplerOutput(
        token=token,
        logprob=float(logprobs[token]) if request.logprob and token >= 0 else 0.0,
        targets=[float(logprobs[target]) for target in request.targets],
        top=[(candidate, float(logprobs[candidate])) for candidate in best if np.isfinite(scores[candidate])],
    )


def _draw(logits: Scores, draw: TokenSamplingParams) -> int:
    allowed = np.ones(len(logits), dtype=bool)
    if draw.mask is not None:
        allowed = np.unpackbits(draw.mask.view(np.uint8), count=len(logits), bitorder="little").astype(bool)
    if not allowed.any() or not np.isfinite(logits[allowed]).all():
        return -1
    scores = np.where(allowed, _adjust(logits, draw), -np.inf)
    if draw.temperature == 0:
        return int(scores.argmax())
    weights = np.where(allowed, np.exp((scores - scores.max()) / draw.temperature), 0)
    weights[scores < _lowest_kept(scores, weights, draw)] = 0
    weights[weights < draw.min_p] = 0
    # Tokens race, each at the speed of its weight. This is the Gumbel-max trick without its outer logarithm.
    return int((weights / _distances(draw.key, len(logits))).argmax())


def _adjust(logits: Scores, draw: TokenSamplingParams) -> Scores:
    scores = logits.copy()
    repeated, penalty = list(draw.repeated), draw.repetition_penalty
    scores[repeated] = np.where(scores[repeated] > 0, scores[repeated] / penalty, scores[repeated] * penalty)
    scores = scores.clip(-_LARGEST, _LARGEST)
    scores[list(draw.bias)] += list(draw.bias.values())
    return scores.clip(-_LARGEST, _LARGEST)


def _lowest_kept(scores: Scores, weights: Scores, draw: TokenSamplingParams) -> float:
    """The lowest score that top-k and then top-p keep. Tokens that tie stay or go together."""
    if draw.top_k <= 0 and draw.top_p >= 1:
        return -np.inf
    order = np.argsort(-scores)
    if 0 < draw.top_k < len(order):
        order = order[scores[order] >= scores[order[draw.top_k - 1]]]
    mass = weights[order].cumsum()
    return float(scores[order[np.searchsorted(mass, draw.top_p * mass[-1])]])


def _distances(key: int, count: int) -> Scores:
    """An exponential variate for each token, from the SplitMix64 stream that `key` seeds."""
    bits = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key % 2**64)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    uniform = ((bits >> np.uint64(32)).astype(np.float64) + 0.5) / 2**32
    distances: Scores = -np.log1p(-uniform)
    return distances
