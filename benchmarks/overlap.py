"""How busy the engine keeps a stand-in for a GPU, which takes 16 ms a step, with 256 sequences.

    python benchmarks/overlap.py

The tokenizer, the grammars, the scheduler and the layout of the Triton kernels' inputs are real. The device
is a clock: a step starts when it has been launched and the one before it has ended.
"""

import time
from collections.abc import Sequence
from contextlib import closing

import numpy as np
import torch

import forkwright as fw
from forkwright.grammar.masks import allows, first_token
from forkwright.kernels.interface import CacheShape, KvGroups
from forkwright.kernels.triton.buckets import buckets
from forkwright.kernels.triton.inputs import TritonStepInputs
from forkwright.programs.client import Client
from forkwright.protocol.step import (
    DEVICE_OVERLAP,
    CacheLayout,
    LogitsRequest,
    Overlap,
    PendingOutputs,
    Pools,
    SamplerOutput,
    StepPlan,
)
from forkwright.runtime.backend import LocalBackend
from forkwright.runtime.context import EngineContext
from forkwright.runtime.models import Checkpoint
from forkwright.runtime.options import RuntimeOptions
from forkwright.server.running import tune_garbage_collector

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEP_SECONDS, SEQUENCES, STEP_TOKENS, PAGES = 0.016, 256, 2048, 2**15
RECORD = {"name": {"type": "string"}, "city": {"type": "string"}, "note": {"type": "string"}}
SCHEMA = {
    "type": "array",
    "items": {
        "type": "object",
        "properties": RECORD,
        "required": list(RECORD),
        "additionalProperties": False,
    },
    "minItems": 6,
    "maxItems": 6,
}


class StandInDevice:
    cache_layout = CacheLayout(Pools(PAGES, 0, 0))

    def __init__(self, overlap: Overlap) -> None:
        self.overlap = overlap
        self.words: list[int] = []
        self.closers: list[int] = []
        self.steps: list[tuple[float, int]] = []
        """When each step starts, and its sequences."""
        self._free_at = 0.0
        self._buckets = buckets(STEP_TOKENS, 32, KvGroups(CacheShape(32, 8, 128)), torch.bfloat16, 132)
        self._inputs = TritonStepInputs(
            self._buckets[-1], Pools(PAGES, None, None), 2**20, torch.device("cpu")
        )

    def forward(self, plan: StepPlan) -> None:
        rows = sum(len(chunk.tokens) for chunk in plan.chunks)
        bucket = next(each for each in self._buckets if each.rows >= rows)
        self._inputs.send(self._inputs.lay_out(plan.chunks, bucket, STEP_TOKENS))
        start = max(self._free_at, time.perf_counter())
        self.steps.append((start, len(plan.chunks)))
        self._free_at = start + STEP_SECONDS

    def sample(self, requests: Sequence[LogitsRequest]) -> PendingOutputs:
        if masks := [
            each.sampling.mask for each in requests if each.sampling and each.sampling.mask is not None
        ]:
            np.concatenate(masks)
        done_at = self._free_at = max(self._free_at, time.perf_counter())

        def wait() -> list[SamplerOutput]:
            time.sleep(max(done_at - time.perf_counter(), 0))
            return list(map(self._output, requests))

        return PendingOutputs(wait)

    def close(self) -> None:
        pass

    def _output(self, request: LogitsRequest) -> SamplerOutput:
        """Words, and in a string after about ten of them its end."""
        token = -1
        if params := request.sampling:
            token = self.words[params.key % len(self.words)]
            if (mask := params.mask) is not None and not (params.key % 11 and allows(mask, token)):
                token = next((each for each in self.closers if allows(mask, each)), None) or first_token(mask)
        return SamplerOutput(token, -1.0, [-1.0] * len(request.targets), [(token, -1.0)] * request.top)


@fw.program
def write(s: fw.State, index: int, arguments: dict) -> None:
    s += fw.user(f"{index}: " + "Tell me more. " * 180) + fw.assistant(fw.gen("text", **arguments))


def busy_share(overlap: Overlap, arguments: dict) -> float:
    """Over the steps in which nearly all sequences decode."""
    device = StandInDevice(overlap)
    context = EngineContext(
        Checkpoint.open(TOKENIZER), RuntimeOptions(step_tokens=STEP_TOKENS), lambda *_: device
    )
    pieces = context.vocabulary.token_bytes
    device.words = [token for token, piece in enumerate(pieces) if piece[:1] == b" " and piece[1:].isalpha()]
    device.closers = [pieces.index(piece) for piece in (b'",', b'"},', b'"}', b' "', b' {"', b'"')]
    with closing(Client(LocalBackend(context))) as client:
        tune_garbage_collector()
        calls = [write(index, arguments) for index in range(SEQUENCES)]
        assert not any(result.error for result in client.map(calls, concurrency=SEQUENCES, top_p=0.9, seed=0))
    starts = [start for start, count in device.steps if count >= 0.95 * SEQUENCES]
    return (len(starts) - 1) * STEP_SECONDS / (starts[-1] - starts[0])


if __name__ == "__main__":
    for name, arguments in {
        "text": {"max_tokens": 250},
        "schema": {"schema": SCHEMA, "max_tokens": 2000},
    }.items():
        serial, ahead = (busy_share(overlap, arguments) for overlap in (Overlap(), DEVICE_OVERLAP))
        print(f"{name}: busy {ahead:.0%} of the time, and {serial:.0%} without running ahead")
