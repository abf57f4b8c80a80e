"""Encodes logits requests as records for the sampling kernel, and decodes its outputs."""

import math
from array import array
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from forkwright.kernels.cpu.memory import Pointer
from forkwright.protocol.errors import EngineError
from forkwright.protocol.step import LogitBias, LogitsRequest, Mask, SamplerOutput, TokenSamplingParams

_MASK_BITS = 32


class Numbers(NamedTuple):
    """An array of doubles, which also represent token ids exactly."""

    start: Pointer
    length: int


class RequestRecord(NamedTuple):
    """A `LogitsRequest` that compiled code can read, with the buffers for its output."""

    should_sample: int
    key: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    repeated: Numbers
    biased: Numbers
    biases: Numbers
    mask: Pointer
    needed: Pointer
    """A bitmask of the logits that the output depends on."""
    needs_logprobs: int
    sampled: Pointer
    """Receives the sampled token and its log-probability."""
    targets: Numbers
    """The tokens to score. The kernel overwrites each with its log-probability."""
    top_tokens: Numbers
    top_logprobs: Numbers


class RequestEncoder:
    """Makes `RequestRecord`s. Compiled code checks no bounds, so every index is checked here."""

    def __init__(self, vocabulary_size: int) -> None:
        self._size = vocabulary_size
        self._words = -(-vocabulary_size // _MASK_BITS)
        self._full_mask = Pointer(np.full(self._words, -1, np.int32))
        self._empty = Numbers(Pointer(array("d")), 0)

    def encode(self, request: LogitsRequest) -> RequestRecord:
        params = request.sampling or TokenSamplingParams(key=0)
        mask = self._full_mask if params.mask is None else self._mask(params.mask)
        biased, biases = self._bias(params.bias)
        top = min(request.top, self._size)
        needs_logprobs = bool(request.logprob or request.targets or top > 0)
        return RequestRecord(
            should_sample=int(request.sampling is not None),
            key=(params.key + 2**63) % 2**64 - 2**63,
            temperature=float(params.temperature),
            top_k=min(params.top_k, self._size),
            top_p=float(params.top_p),
            min_p=float(params.min_p),
            repetition_penalty=float(params.repetition_penalty),
            repeated=self._tokens(params.repeated),
            biased=biased,
            biases=biases,
            mask=mask,
            needed=self._full_mask if needs_logprobs else mask,
            needs_logprobs=int(needs_logprobs),
            sampled=Pointer(array("d", (-1.0, 0.0))),
            targets=self._tokens(request.targets),
            top_tokens=self._numbers([-1] * top),
            top_logprobs=self._numbers([-math.inf] * top),
        )

    def _mask(self, mask: Mask) -> Pointer:
        if mask.dtype != np.int32 or mask.ndim != 1 or len(mask) < self._words:
            raise EngineError(f"A mask must be {self._words} int32 words, not {mask.dtype}{list(mask.shape)}")
        return Pointer(np.ascontiguousarray(mask))

    def _tokens(self, tokens: Sequence[int]) -> Numbers:
        if tokens:
            self._check_range(min(tokens), max(tokens))
        return self._numbers(tokens)

    def _bias(self, bias: LogitBias) -> tuple[Numbers, Numbers]:
        if not bias:
            return self._empty, self._empty
        self._check_range(int(bias.tokens.min()), int(bias.tokens.max()))
        tokens, values = (np.ascontiguousarray(each, np.float64) for each in (bias.tokens, bias.values))
        return Numbers(Pointer(tokens), len(tokens)), Numbers(Pointer(values), len(values))

    def _check_range(self, lowest: int, highest: int) -> None:
        if lowest < 0 or highest >= self._size:
            raise EngineError(f"A logits request names a token outside the vocabulary of {self._size}")

    def _numbers(self, values: Sequence[float]) -> Numbers:
        return Numbers(Pointer(array("d", values)), len(values)) if values else self._empty


def decode_output(request: LogitsRequest, record: RequestRecord) -> SamplerOutput:
    token, logprob = _doubles(record.sampled)
    top = zip(_doubles(record.top_tokens.start), _doubles(record.top_logprobs.start), strict=True)
    return SamplerOutput(
        token=int(token),
        logprob=logprob if request.logprob else 0.0,
        targets=_doubles(record.targets.start),
        top=[(int(candidate), value) for candidate, value in top if candidate >= 0],
    )


def _doubles(pointer: Pointer) -> list[float]:
    return cast("array[float]", pointer.owner).tolist()
