"""Check the GPU back end on a real GPU, then time it. Run by `scripts/gpu_check.sh`, with no network."""

import random
import subprocess
import sys
import warnings

import torch
import triton
from torch import Tensor

from benchmarks.gpu_model import LLAMA_3_8B, QWEN_3_MOE, RandomWeights, Setup, loaded
from benchmarks.gpu_runtime import time_runtime
from benchmarks.gpu_timings import bandwidth, time_attention
from forkwright.protocol.step import (
    PAGE_TOKENS,
    Chunk,
    LogitBias,
    LogitsRequest,
    Runner,
    StepPlan,
    TokenSamplingParams,
)
from forkwright.radix import pages_for

_TOLERANCE = 0.1
"""A share of the logits' spread. It allows for sixteen-bit rounding, while unrelated logits differ by 1.4.

The median is compared, since rounding can send a single row to another expert.
"""

_FORKS = 3


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit(
            f"There is no GPU: torch {torch.__version__} finds no CUDA or ROCm device. Nothing was checked."
        )
    print(
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}", flush=True
    )
    if subprocess.run([sys.executable, "-m", "pytest", "-q", "tests/kernels/triton/cases"]).returncode:
        sys.exit("FAILED: the kernels' tests did not pass on this GPU.")
    check([Setup(config, torch.device("cuda", 0)) for config in (LLAMA_3_8B, QWEN_3_MOE)])


def check(setups: list[Setup]) -> None:
    for setup in setups:
        compare(setup)
    peak = bandwidth(setups[0])
    print(f"\nMeasured memory bandwidth: {peak / 1e9:.0f} GB/s")
    time_attention(setups[0])
    for setup in setups:
        time_runtime(setup, peak)


def compare(setup: Setup) -> None:
    found = {}
    for kind in ("reference", "eager", "graphs"):
        with loaded(setup, RandomWeights(setup), kind, pages_for(setup.prompt) + 2 * _FORKS) as runner:
            found[kind] = torch.cat([_centred_logits(runner, plan) for plan in _plans(setup)])
            if kind == "eager" and (count := _synchronisations(runner)):
                sys.exit(f"FAILED: launching a step waits for the device {count} times.")
    print(f"\n{setup.config['model_type']}: median error over the logits' spread (at most {_TOLERANCE})")
    for ours, theirs in (("eager", "reference"), ("graphs", "reference"), ("graphs", "eager")):
        error = float(((found[ours] - found[theirs]).norm(dim=1) / found[theirs].norm(dim=1)).median())
        print(f"{ours} against {theirs}: {error:.4f}")
        if not error <= _TOLERANCE:
            sys.exit(f"FAILED: {ours} and {theirs} disagree.")


def _plans(setup: Setup) -> list[StepPlan]:
    """A prefill into shuffled pages, then two decode steps of its forks, so a graph replays on new inputs."""
    rng, length, size = random.Random(0), setup.prompt, setup.architecture.vocabulary_size
    pages = rng.sample(range(pages_for(length)), pages_for(length))
    own = range(len(pages), len(pages) + 2 * _FORKS, 2)
    tables = [[*pages[: length // PAGE_TOKENS], page, page + 1] for page in own]
    plans = [StepPlan([Chunk(rng.choices(range(size), k=length), 0, pages)], [0, length - 1], [])]
    for start in (length, length + 1):
        chunks = [Chunk([rng.randrange(size)], start, table) for table in tables]
        copies = [(pages[-1], page) for page in own] if start == length else []
        plans.append(StepPlan(chunks, list(range(_FORKS)), copies))
    return plans


def _centred_logits(runner: Runner, plan: StepPlan) -> Tensor:
    runner.forward(plan)
    outputs = runner.sample([LogitsRequest(targets=range(256))] * len(plan.logit_rows))
    logprobs = torch.tensor([output.targets for output in outputs])
    return logprobs - logprobs.mean(1, keepdim=True)


def _synchronisations(runner: Runner) -> int:
    """How many times torch waits for the device while it launches a step that uses all of the sampler."""
    mask = torch.full((2**14,), -1, dtype=torch.int32).numpy()
    params = TokenSamplingParams(
        0, top_k=40, top_p=0.9, repetition_penalty=1.1, repeated=[1], bias=LogitBias.of({2: 1.0}), mask=mask
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        runner.forward(StepPlan([Chunk([1], 0, [0])], [0], [(1, 2)]))
        outputs = runner.sample([LogitsRequest(params, logprob=True, targets=[3], top=2)])
        runner.forward(StepPlan([Chunk([~0], 1, [0])], [], []))
        torch.cuda.set_sync_debug_mode("default")
    assert outputs[0].token >= 0
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


if __name__ == "__main__":
    main()
