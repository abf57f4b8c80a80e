"""Time a prefill into fresh KV pool memory, with and without prefaulting by `cpu/headroom.py`.

Each measurement loads a new runner, warms it up and leaves it idle. It then prefills twice into the same
pages. Only the first prefill can take page faults, so the difference is what they cost.
"""

import argparse
import random
import statistics
import time
from contextlib import closing, nullcontext
from unittest import mock

from kernels_steps import add_runner_options, open_runner

from forkwright.kernels.cpu.headroom import Headroom
from forkwright.protocol.step import Chunk, Runner, StepPlan
from forkwright.radix import pages_for

STEP_TOKENS = 256


def prefill_seconds(runner: Runner, tokens: list[int], first_page: int) -> float:
    started = time.perf_counter()
    for start in range(0, len(tokens), STEP_TOKENS):
        chunk = tokens[start : start + STEP_TOKENS]
        pages = list(range(first_page, first_page + pages_for(start + len(chunk))))
        runner.forward(StepPlan([Chunk(chunk, start, pages)], [], []))
        runner.sample([])
    return time.perf_counter() - started


def measure(arguments: argparse.Namespace, prefaults: bool) -> tuple[float, float, float]:
    """The seconds of a prefill into fresh pages, of one into the same pages again, and their difference."""
    tokens = random.Random(0).choices(range(10_000), k=arguments.tokens)
    with (
        nullcontext() if prefaults else mock.patch.object(Headroom, "note_step"),
        closing(open_runner(arguments, STEP_TOKENS + 2 * arguments.tokens)) as runner,
    ):
        prefill_seconds(runner, tokens[:STEP_TOKENS], first_page=0)
        time.sleep(arguments.idle)
        fresh, reused = (prefill_seconds(runner, tokens, pages_for(STEP_TOKENS)) for _ in range(2))
    return fresh, reused, fresh - reused


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_runner_options(parser)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--idle", type=float, default=1.0, help="seconds before the timed prefill")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    cases = {"off": False, "on": True}
    # Interleaved, so that drift in the machine's speed affects both alike.
    rounds = [{name: measure(arguments, cases[name]) for name in cases} for _ in range(arguments.rounds)]
    print("prefaulting  ms fresh  ms reused  ms difference  its range")
    for name in cases:
        columns = [[1e3 * each[name][column] for each in rounds] for column in range(3)]
        fresh, reused, difference = map(statistics.median, columns)
        spread = f"{min(columns[2]):.0f} to {max(columns[2]):.0f}"
        print(f"{name:11}  {fresh:8.0f}  {reused:9.0f}  {difference:13.0f}  {spread}")


if __name__ == "__main__":
    main()
