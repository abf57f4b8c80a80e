"""The reference sampler, in plain numpy. It specifies what every back end's sampler must compute."""

import numpy as np
from numpy.typing import NDArray

from forkwright.protocol.step import LogitsRequest, SamplerOutput, TokenSamplingParams

Scores = NDArray[np.float64]

_LARGEST = 1e30
"""Penalties and biases saturate here, so that an allowed token never ties with a masked one."""


def sample_row(logits: NDArray[np.float32], request: LogitsRequest) -> SamplerOutput:
    scores = logits.astype(np.float64)
    with np.errstate(all="ignore"):
        logprobs = scores - np.logaddexp.reduce(scores)
        token = _sample_token(scores, request.sampling) if request.sampling else -1
    best = np.argsort(-scores, kind="stable")[: request.top].tolist() if request.top else []
    return SamplerOutput(
        token=token,
        logprob=float(logprobs[token]) if request.logprob and token >= 0 else 0.0,
        targets=[float(logprobs[target]) for target in request.targets],
        top=[(candidate, float(logprobs[candidate])) for candidate in best if np.isfinite(scores[candidate])],
    )


def _sample_token(logits: Scores, params: TokenSamplingParams) -> int:
    allowed = np.ones(len(logits), dtype=bool)
    if params.mask is not None:
        allowed = np.unpackbits(params.mask.view(np.uint8), count=len(logits), bitorder="little").astype(bool)
    if not allowed.any() or not np.isfinite(logits[allowed]).all():
        return -1
    scores = np.where(allowed, _penalize_and_bias(logits, params), -np.inf)
    if params.temperature == 0:
        return int(scores.argmax())
    weights = np.where(allowed, np.exp((scores - scores.max()) / params.temperature), 0)
    weights[scores < _lowest_kept(scores, weights, params)] = 0
    weights[weights < params.min_p] = 0
    # The Gumbel-max trick, without its outer logarithm: the largest ratio of weight to exponential noise.
    return int((weights / exponential_noise(params.key, np.arange(len(logits)))).argmax())


def _penalize_and_bias(logits: Scores, params: TokenSamplingParams) -> Scores:
    scores = logits.copy()
    repeated, penalty = list(params.repeated), params.repetition_penalty
    scores[repeated] = np.where(scores[repeated] > 0, scores[repeated] / penalty, scores[repeated] * penalty)
    scores = scores.clip(-_LARGEST, _LARGEST)
    scores[params.bias.tokens] += params.bias.values
    return scores.clip(-_LARGEST, _LARGEST)


def _lowest_kept(scores: Scores, weights: Scores, params: TokenSamplingParams) -> float:
    """The lowest score that top-k and then top-p keep. Tokens that tie stay or go together."""
    if params.top_k <= 0 and params.top_p >= 1:
        return -np.inf
    order = np.argsort(-scores)
    if 0 < params.top_k < len(order):
        order = order[scores[order] >= scores[order[params.top_k - 1]]]
    mass = weights[order].cumsum()
    return float(scores[order[np.searchsorted(mass, params.top_p * mass[-1])]])


def exponential_noise(key: int, tokens: NDArray[np.int64]) -> Scores:
    """An exponential variate for each token, from the SplitMix64 stream that `key` seeds."""
    bits = (tokens + 1).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key % 2**64)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    uniform = ((bits >> np.uint64(32)).astype(np.float64) + 0.5) / 2**32
    noise: Scores = -np.log1p(-uniform)
    return noise
