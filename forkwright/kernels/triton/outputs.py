"""Answers to a step's questions, worked out on the device and fetched all at once."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice

import torch
from torch import Tensor

from forkwright.kernels.triton.draws import draw_tokens, flat_places
from forkwright.kernels.triton.transfers import upload
from forkwright.protocol.step import LogitsRequest, SamplerOutput, TokenSamplingParams

_NO_DRAW = TokenSamplingParams(key=0, temperature=0)


class DeviceOutputs:
    """What some rows of logits say, still on the device. Float32 holds token ids exactly too."""

    def __init__(self, logits: Tensor, requests: Sequence[LogitsRequest]) -> None:
        self._questions = requests
        self._top = min(max(request.top for request in requests), logits.shape[1])
        self._is_scored = any(request.logprob or request.targets or request.top for request in requests)
        tokens = draw_tokens(logits, [request.sampling or _NO_DRAW for request in requests])
        columns = [tokens[:, None]]
        targets = []
        if self._is_scored:
            columns += [
                logits.float().logsumexp(1, keepdim=True),
                logits.gather(1, columns[0].clamp(0).long()),
            ]
            places = flat_places([request.targets for request in requests], logits.shape[1])
            targets = [logits.take(upload(places, logits.device)).float()] if len(places) else []
        if self._top:
            # Sixteen-bit logits often tie, and `topk` would break ties otherwise than a greedy draw.
            columns += [part[:, : self._top] for part in logits.sort(descending=True, stable=True)]
        table = torch.cat([column.float() for column in columns], dim=1)
        self._width = table.shape[1]
        self.parts = [table.flatten(), *targets]

    def read(self, numbers: Iterator[float]) -> list[SamplerOutput]:
        """Takes as many numbers as `parts` has."""
        lines = [list(islice(numbers, self._width)) for _ in self._questions]
        return [self._answer(*pair, numbers) for pair in zip(self._questions, lines, strict=True)]

    def _answer(self, request: LogitsRequest, line: list[float], targets: Iterator[float]) -> SamplerOutput:
        token = int(line[0]) if request.sampling else -1
        if not self._is_scored:
            return SamplerOutput(token)
        normalizer, drawn, *best = line[1:]
        top = list(zip(best[self._top :], best[: self._top], strict=True))[: request.top]
        return SamplerOutput(
            token=token,
            logprob=drawn - normalizer if request.logprob and token >= 0 else 0.0,
            targets=[logit - normalizer for logit in islice(targets, len(request.targets))],
            top=[(int(candidate), logit - normalizer) for candidate, logit in top if math.isfinite(logit)],
        )


def fetch(findings: list[DeviceOutputs]) -> list[SamplerOutput]:
    """This is the step's one wait for the device."""
    numbers = iter(torch.cat([part for some in findings for part in some.parts]).tolist())
    return [answer for some in findings for answer in some.read(numbers)]
