"""Questions as records that compiled code can read, and answers from what it writes back."""

import math
from array import array
from collections.abc import Collection
from typing import NamedTuple, cast

import numpy as np

from forkwright.kernels.cpu.memory import Pointer
from forkwright.protocol.errors import EngineError
from forkwright.protocol.step import LogitsRequest, Mask, SamplerOutput, TokenSamplingParams

_MASK_BITS = 32


class Numbers(NamedTuple):
    """Doubles, which hold token ids exactly too."""

    start: Pointer
    length: int


class RequestRecord(NamedTuple):
    draws: int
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
    """A mask of the logits that the answer depends on."""
    normalizes: int
    reply: Pointer
    """Receives the token and its log-probability."""
    targets: Numbers
    """Tokens, which their log-probabilities replace."""
    top_tokens: Numbers
    top_logprobs: Numbers


class RequestEncoder:
    """Compiled code checks no bounds, so every index is checked here."""

    def __init__(self, vocabulary_size: int) -> None:
        self._size = vocabulary_size
        self._words = -(-vocabulary_size // _MASK_BITS)
        self._everything = Pointer(np.full(self._words, -1, np.int32))
        self._nothing = Numbers(Pointer(array("d")), 0)

    def ask(self, request: LogitsRequest) -> RequestRecord:
        draw = request.sampling or TokenSamplingParams(key=0)
        mask = self._everything if draw.mask is None else self._mask(draw.mask)
        top = min(request.top, self._size)
        normalizes = bool(request.logprob or request.targets or top > 0)
        return RequestRecord(
            draws=int(request.sampling is not None),
            key=(draw.key + 2**63) % 2**64 - 2**63,
            temperature=float(draw.temperature),
            top_k=min(draw.top_k, self._size),
            top_p=float(draw.top_p),
            min_p=float(draw.min_p),
            repetition_penalty=float(draw.repetition_penalty),
            repeated=self._tokens(draw.repeated),
            biased=self._tokens(draw.bias),
            biases=self._numbers(draw.bias.values()),
            mask=mask,
            needed=self._everything if normalizes else mask,
            normalizes=int(normalizes),
            reply=Pointer(array("d", (-1.0, 0.0))),
            targets=self._tokens(request.targets),
            top_tokens=self._numbers([-1] * top),
            top_logprobs=self._numbers([-math.inf] * top),
        )

    def _mask(self, mask: Mask) -> Pointer:
        if mask.dtype != np.int32 or mask.ndim != 1 or len(mask) < self._words:
            raise EngineError(f"A mask must be {self._words} int32 words, not {mask.dtype}{list(mask.shape)}")
        return Pointer(np.ascontiguousarray(mask))

    def _tokens(self, tokens: Collection[int]) -> Numbers:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self._size:
            raise EngineError(f"A question names a token outside the vocabulary of {self._size}")
        return self._numbers(tokens)

    def _numbers(self, values: Collection[float]) -> Numbers:
        return Numbers(Pointer(array("d", values)), len(values)) if values else self._nothing


def read_answer(request: LogitsRequest, ask: RequestRecord) -> SamplerOutput:
    token, logprob = _doubles(ask.reply)
    top = zip(_doubles(ask.top_tokens.start), _doubles(ask.top_logprobs.start), strict=True)
    return SamplerOutput(
        token=int(token),
        logprob=logprob if request.logprob else 0.0,
        targets=_doubles(ask.targets.start),
        top=[(int(candidate), value) for candidate, value in top if candidate >= 0],
    )


def _doubles(pointer: Pointer) -> list[float]:
    return cast("array[float]", pointer.owner).tolist()
