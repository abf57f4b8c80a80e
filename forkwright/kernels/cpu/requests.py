"""Encodes logits requests as records for the sampling kernel, and decodes its outputs."""

import math
import struct
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from forkwright.kernels.cpu.memory import Pointer
from forkwright.protocol.errors import EngineError
from forkwright.protocol.step import LogitsRequest, Mask, SamplerOutput, TokenSamplingParams

_MASK_BITS = 32
_NO_SAMPLING = TokenSamplingParams(key=0)
_RECORD = struct.Struct("qQdq3d16q")
"""A `RequestRecord`, flattened. Packing it directly is many times faster than building the tuples."""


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


def example_record() -> RequestRecord:
    """It gives compiled code the record's types."""
    numbers, mask = Numbers(Pointer(array("d")), 0), Pointer(np.zeros(1, np.int32))
    settings, lists = (0, 0, 0.0, 0, 0.0, 0.0, 0.0), (numbers, numbers, numbers)
    return RequestRecord(*settings, *lists, mask, mask, 0, numbers.start, *lists)


class EncodedRequests:
    """The bytes of a step's `RequestRecord`s, and the memory that they point to.

    Compiled code checks no bounds, so every index is checked here.
    """

    def __init__(self, requests: Sequence[LogitsRequest], full_mask: Pointer, vocabulary_size: int) -> None:
        self._requests = requests
        self._size = vocabulary_size
        self._full_mask = full_mask
        self._masks: list[Mask] = []
        self._numbers: list[array[float]] = []
        """For each request: the sampled token and its log-probability, then the record's `Numbers`."""
        self.records = list(map(self._encode, requests))

    def outputs(self) -> list[SamplerOutput]:
        """Call it once the kernel has run."""
        return list(map(self._decode, self._requests, self._numbers))

    def _encode(self, request: LogitsRequest) -> bytes:
        params, targets, top = request.sampling or _NO_SAMPLING, request.targets, request.top
        numbers = array("d", (-1.0, 0.0))
        if targets or top or params.repeated:
            top = min(top, self._size)
            numbers.extend(
                [*self._checked(targets), *[-1] * top, *[-math.inf] * top, *self._checked(params.repeated)]
            )
        self._numbers.append(numbers)
        bias = params.bias.packed
        if bias.size and not 0 <= bias.lowest <= bias.highest < self._size:
            self._checked([bias.lowest, bias.highest])
        mask = self._full_mask.address if params.mask is None else self._mask(params.mask)
        needs_logprobs = bool(request.logprob or targets or top)
        start, target_count = numbers.buffer_info()[0], len(targets)
        tops = start + 8 * (2 + target_count)
        # fmt: off
        return _RECORD.pack(
            request.sampling is not None, params.key % 2**64, params.temperature,
            min(params.top_k, self._size), params.top_p, params.min_p, params.repetition_penalty,
            tops + 16 * top, len(params.repeated),
            bias.address, bias.size, bias.address + 8 * bias.size, bias.size,
            mask, self._full_mask.address if needs_logprobs else mask, needs_logprobs,
            start, start + 16, target_count, tops, top, tops + 8 * top, top,
        )
        # fmt: on

    def _decode(self, request: LogitsRequest, numbers: "array[float]") -> SamplerOutput:
        token, logprob = int(numbers[0]), numbers[1] if request.logprob else 0.0
        if not (request.targets or request.top):
            return SamplerOutput(token, logprob)
        rest, count, top = numbers.tolist()[2:], len(request.targets), min(request.top, self._size)
        best = zip(rest[count : count + top], rest[count + top :], strict=False)
        return SamplerOutput(
            token, logprob, rest[:count], [(int(each), value) for each, value in best if each >= 0]
        )

    def _mask(self, mask: Mask) -> int:
        words = -(-self._size // _MASK_BITS)
        if mask.dtype != np.int32 or mask.ndim != 1 or len(mask) < words:
            raise EngineError(f"A mask must be {words} int32 words, not {mask.dtype}{list(mask.shape)}")
        self._masks.append(mask := np.ascontiguousarray(mask))
        return mask.ctypes.data

    def _checked(self, tokens: Sequence[int]) -> Sequence[int]:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self._size:
            raise EngineError(f"A logits request names a token outside the vocabulary of {self._size}")
        return tokens


def full_mask(vocabulary_size: int) -> Pointer:
    return Pointer(np.full(-(-vocabulary_size // _MASK_BITS), -1, np.int32))
