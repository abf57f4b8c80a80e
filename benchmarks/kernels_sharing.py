"""Time a decoding step of branches with a common prefix, with and without shared-prefix attention."""

import argparse
import random

from kernels_steps import add_runner_options, fill_pages, median_seconds, open_runner

from forkwright.kernels.cpu.runner import CpuRunner
from forkwright.kernels.host_tier import HostTier
from forkwright.protocol.step import PAGE_TOKENS, Chunk, StepPlan

OWN_PAGES = 2


def forked(branches: int, shared_pages: int) -> StepPlan:
    """Each branch is halfway through the last of its own pages."""
    position = (shared_pages + OWN_PAGES) * PAGE_TOKENS - PAGE_TOKENS // 2
    firsts = range(shared_pages, shared_pages + branches * OWN_PAGES, OWN_PAGES)
    chunks = [
        Chunk([first], position, [*range(shared_pages), *range(first, first + OWN_PAGES)]) for first in firsts
    ]
    return StepPlan(chunks, list(range(branches)), [])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_runner_options(parser)
    parser.add_argument("--branches", type=int, default=32)
    parser.add_argument("--shared", type=int, nargs="+", default=[0, 1000, 4000], help="tokens")
    arguments = parser.parse_args()
    runner = open_runner(arguments, max(arguments.shared) + arguments.branches * OWN_PAGES * PAGE_TOKENS)
    assert isinstance(runner, HostTier)
    runner = runner.runner
    assert isinstance(runner, CpuRunner)
    fill_pages(runner, random.Random(0).sample(range(10_000), 256))
    print("shared tokens  ms apart  ms together  gain")
    for shared in arguments.shared:
        plan, seconds = forked(arguments.branches, shared // PAGE_TOKENS), []
        for sharing in (False, True):
            runner.shares_prefixes = sharing
            seconds.append(median_seconds(runner, plan, arguments.seconds))
        apart, together = seconds
        print(f"{shared:13}  {apart * 1e3:8.1f}  {together * 1e3:11.1f}  {apart / together:4.1f}")
    runner.close()


if __name__ == "__main__":
    main()
