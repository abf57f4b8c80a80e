"""Time single steps of a runner, sampling included: decoding, a few rows at once, and prefill."""

import argparse
import random
import statistics
import time

from forkwright.protocol.step import PAGE_TOKENS, Chunk, LogitsRequest, Runner, StepPlan, TokenSamplingParams
from forkwright.runtime.models import Checkpoint, load_runner
from forkwright.runtime.options import RunnerOptions

# Each is a number of sequences, their context length, and the new rows of each.
STEPS = [(1, 128, 1), (1, 2048, 1), (1, 128, 2), (1, 128, 4), (1, 128, 8), (8, 128, 1), (32, 128, 1)]
STEPS += [(1, 0, 256), (1, 1792, 256)]


def median_seconds(runner: Runner, plan: StepPlan, budget: float) -> float:
    requests = [
        LogitsRequest(TokenSamplingParams(row, temperature=0.8, top_k=40, top_p=0.95))
        for row in plan.logit_rows
    ]
    times: list[float] = []
    while sum(times) < budget or len(times) < 3:
        start = time.perf_counter()
        runner.forward(plan)
        runner.sample(requests)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def fill_pages(runner: Runner, tokens: list[int]) -> None:
    """Put real keys and values in every page, by computing some and copying them."""
    count = len(tokens) // PAGE_TOKENS
    runner.forward(StepPlan([Chunk(tokens, 0, list(range(count)))], [], []))
    runner.sample([])
    runner.forward(
        StepPlan([], [], [(page % count, page) for page in range(count, runner.cache_layout.pages.full)])
    )
    runner.sample([])


def add_runner_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantize")
    parser.add_argument("--kv-cache-dtype")
    parser.add_argument("--threads", type=int)


def open_runner(arguments: argparse.Namespace, kv_cache_tokens: int) -> Runner:
    chosen = {name: getattr(arguments, name) for name in ("quantize", "kv_cache_dtype", "threads")}
    options = RunnerOptions(device="cpu", kv_cache_tokens=kv_cache_tokens, **chosen)
    return load_runner(Checkpoint.open(arguments.model), options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_runner_options(parser)
    parser.add_argument("--seconds", type=float, default=0.5, help="for each step")
    arguments = parser.parse_args()
    runner = open_runner(arguments, 32 * 144)
    tokens = random.Random(0).sample(range(10_000), 256)
    fill_pages(runner, tokens)
    print("sequences  context  new rows  ms a step  rows a second")
    for sequences, context, rows in STEPS:
        pages = -(-(context + rows) // PAGE_TOKENS)
        chunks = [
            Chunk(tokens[:rows], context, list(range(n * pages, (n + 1) * pages))) for n in range(sequences)
        ]
        logit_rows = list(range(sequences * rows)) if context and rows <= 8 else [rows - 1]
        seconds = median_seconds(runner, StepPlan(chunks, logit_rows, []), arguments.seconds)
        print(
            f"{sequences:9}  {context:7}  {rows:8}  {seconds * 1e3:9.1f}  {sequences * rows / seconds:13.0f}"
        )
    runner.close()


if __name__ == "__main__":
    main()
