"""Computes a step's sampler outputs on the device, and fetches them in one copy."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice

import torch
from torch import Tensor

from forkwright.kernels.triton.sampling import flat_indices, sample_tokens
from forkwright.kernels.triton.transfers import download, upload
from forkwright.protocol.step import LogitsRequest, PendingOutputs, SamplerOutput, TokenSamplingParams

_GREEDY = TokenSamplingParams(key=0, temperature=0)


class DeviceOutputs:
    """The sampler outputs for some rows of logits, still on the device.

    Everything is stored as float32, which also represents token ids exactly.
    """

    def __init__(self, logits: Tensor, requests: Sequence[LogitsRequest]) -> None:
        self._requests = requests
        self._top = min(max(request.top for request in requests), logits.shape[1])
        self._needs_logprobs = any(request.logprob or request.targets or request.top for request in requests)
        self.tokens = sample_tokens(logits, [request.sampling or _GREEDY for request in requests])
        columns = [self.tokens[:, None]]
        targets = []
        if self._needs_logprobs:
            columns += [
                logits.float().logsumexp(1, keepdim=True),
                logits.gather(1, columns[0].clamp(0).long()),
            ]
            indices = flat_indices([request.targets for request in requests], logits.shape[1])
            targets = [logits.take(upload(indices, logits.device)).float()] if len(indices) else []
        if self._top:
            best = _best_tokens(logits, self._top)
            columns += [logits.gather(1, best), best]
        table = torch.cat([column.float() for column in columns], dim=1)
        self._width = table.shape[1]
        self.parts = [table.flatten(), *targets]

    def read(self, numbers: Iterator[float]) -> list[SamplerOutput]:
        """Decode the outputs, consuming as many of `numbers` as `parts` has elements."""
        rows = [list(islice(numbers, self._width)) for _ in self._requests]
        return [self._decode(*pair, numbers) for pair in zip(self._requests, rows, strict=True)]

    def _decode(self, request: LogitsRequest, row: list[float], targets: Iterator[float]) -> SamplerOutput:
        token = int(row[0]) if request.sampling else -1
        if not self._needs_logprobs:
            return SamplerOutput(token)
        normalizer, sampled_logit, *best = row[1:]
        top = zip(best[self._top : self._top + request.top], best, strict=False)
        return SamplerOutput(
            token=token,
            logprob=sampled_logit - normalizer if request.logprob and token >= 0 else 0.0,
            targets=[logit - normalizer for logit in islice(targets, len(request.targets))],
            top=[(int(candidate), logit - normalizer) for candidate, logit in top if math.isfinite(logit)],
        )


def _best_tokens(logits: Tensor, count: int) -> Tensor:
    """Sixteen-bit logits often tie. Greedy sampling then takes the first, so the token is part of the key."""
    bits = (logits.float() + 0.0).view(torch.int32)  # The sum makes zeros of both signs equal.
    keys = bits.where(bits >= 0, bits ^ 0x7FFFFFFF).long().bitwise_left_shift_(32)
    return keys.sub_(torch.arange(logits.shape[1], device=logits.device)).topk(count).indices


def fetch(batches: list[DeviceOutputs]) -> PendingOutputs:
    """Copy all outputs to the host. Reading them is the step's only synchronization with the device."""
    wait = download(torch.cat([part for batch in batches for part in batch.parts]))

    def read() -> list[SamplerOutput]:
        numbers = iter(wait().tolist())
        return [output for batch in batches for output in batch.read(numbers)]

    return PendingOutputs(read)
