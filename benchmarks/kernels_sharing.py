"""Time a decoding step of branches with a common prefix, with and without shared-prefix attention."""

import argparse
import random
import statistics

from kernels_steps import add_runner_options, fill_pages, median_seconds, open_runner

from forkwright.kernels.cpu.runner import CpuRunner
from forkwright.kernels.host_tier import HostTier
from forkwright.protocol.step import PAGE_TOKENS, Chunk, StepPlan

OWN_PAGES = 2
ROUNDS = 9


def forked(branches: int, shared_pages: int) -> StepPlan:
    """Each branch is halfway through the last of its own pages."""
    position = (shared_pages + OWN_PAGES) * PAGE_TOKENS - PAGE_TOKENS // 2
    firsts = range(shared_pages, shared_pages + branches * OWN_PAGES, OWN_PAGES)
    chunks = [
        Chunk([first], position, [*range(shared_pages), *range(first, first + OWN_PAGES)]) for first in firsts
    ]
    return StepPlan(chunks, list(range(branches)), [])


def step_seconds(runner: CpuRunner, plan: StepPlan, sharing: bool, budget: float) -> float:
    runner.shares_prefixes = sharing
    return median_seconds(runner, plan, budget / ROUNDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_runner_options(parser)
    parser.add_argument("--seconds", type=float, default=0.5, help="for each step")
    parser.add_argument("--branches", type=int, default=32)
    parser.add_argument("--shared", type=int, nargs="+", default=[1000, 4000], help="tokens")
    arguments = parser.parse_args()
    runner = open_runner(arguments, max(arguments.shared) + arguments.branches * OWN_PAGES * PAGE_TOKENS)
    assert isinstance(runner, HostTier)
    runner = runner.runner
    assert isinstance(runner, CpuRunner)
    fill_pages(runner, random.Random(0).sample(range(10_000), 256))
    print("shared tokens  ms without them  ms apart  ms together  gain on the step  on the prefix")
    for shared in arguments.shared:
        plan = forked(arguments.branches, shared // PAGE_TOKENS)
        cases = [(forked(arguments.branches, 0), False), (plan, False), (plan, True)]
        # Interleaved, so that drift in the machine's speed affects all three alike.
        rounds = [[step_seconds(runner, *case, arguments.seconds) for case in cases] for _ in range(ROUNDS)]
        bare, apart, together = (statistics.median(times) * 1e3 for times in zip(*rounds, strict=True))
        gains = f"{apart / together:16.1f}  {(apart - bare) / (together - bare):13.1f}"
        print(f"{shared:13}  {bare:15.1f}  {apart:8.1f}  {together:11.1f}  {gains}", flush=True)
    runner.close()


if __name__ == "__main__":
    main()
