"""Turns sampling arguments and a sequence's history into the parameters for sampling its next token."""

import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from hashlib import blake2b
from typing import Self

from forkwright.protocol.sampling import Sampling
from forkwright.protocol.step import LogitBias, Mask, TokenSamplingParams

MIN_TOKENS_BIAS = -1e4
"""For end tokens before `min_tokens`. It is finite, since a grammar may allow nothing else."""


def random_stream(seed: int, index: int, path: Sequence[int]) -> bytes:
    """The key of one branch's random numbers, from the seed, the `map` index and the fork path."""
    return blake2b(repr((seed, index, *path)).encode(), digest_size=16).digest()


class Sampler:
    """Keeps no state between tokens, so preemption, rollbacks and drafts cannot change a sample."""

    def __init__(self, sampling: Sampling, endings: Sequence[int]) -> None:
        self._sampling = sampling
        self._endings = endings
        self._keyed_hash = blake2b(digest_size=8)
        self._logit_bias = LogitBias.of(sampling.logit_bias or {})
        self._bias_varies = bool(
            sampling.presence_penalty or sampling.frequency_penalty or sampling.min_tokens
        )
        self._penalty = sampling.repetition_penalty or 1.0
        temperature = 1.0 if sampling.temperature is None else sampling.temperature
        self._settings = (
            temperature,
            max(sampling.top_k or 0, 0),
            sampling.top_p or 1.0,
            sampling.min_p or 0.0,
        )

    def with_stream(self, stream: bytes) -> Self:
        """A copy that samples with the random numbers of this `random_stream`."""
        clone = copy.copy(self)
        clone._keyed_hash = blake2b(key=stream, digest_size=8)
        return clone

    def key(self, position: int) -> bytes:
        keyed = self._keyed_hash.copy()
        keyed.update(position.to_bytes(8))
        return keyed.digest()

    def params(
        self, tokens: list[int], output_start: int, mask: Mask | None, boosts: Mapping[int, float] = {}
    ) -> TokenSamplingParams:
        """`boosts` are added to the bias that the sampling arguments give."""
        bias, key = self._logit_bias, int.from_bytes(self.key(len(tokens)))
        if boosts or self._bias_varies:
            bias = bias.updated(self._bias_changes(tokens, output_start, boosts))
        repeated = list(set(tokens)) if self._penalty != 1 else ()
        return TokenSamplingParams(key, *self._settings, self._penalty, repeated, bias, mask)

    def _bias_changes(
        self, tokens: list[int], output_start: int, boosts: Mapping[int, float]
    ) -> dict[int, float]:
        """The tokens whose bias here is not `logit_bias`. That may be large, so it is not copied."""
        sampling, changes = self._sampling, {}
        given = sampling.logit_bias or {}
        presence, frequency = sampling.presence_penalty or 0.0, sampling.frequency_penalty or 0.0
        if presence or frequency:
            for token, times in Counter(tokens[output_start:]).items():
                changes[token] = given.get(token, 0.0) - presence - frequency * times
        if len(tokens) - output_start < (sampling.min_tokens or 0):
            changes |= dict.fromkeys(self._endings, MIN_TOKENS_BIAS)
        for token, boost in boosts.items():
            changes[token] = changes.get(token, given.get(token, 0.0)) + boost
        return changes
