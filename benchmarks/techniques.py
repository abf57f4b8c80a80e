"""What each technique contributes: a workload with everything on, and with that one thing off.

python benchmarks/techniques.py [MODEL [DRAFT_MODEL]]
"""

import random
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import closing

from forkwright.cli.bench import workloads
from forkwright.cli.bench.in_process import InProcess
from forkwright.cli.bench.workloads import BenchRequest, Script

ROUNDS = 3


def quoting(rng: random.Random) -> list[Script]:
    """One stream, greedy, whose answer is mostly a piece of its prompt."""
    passage = " ".join(workloads.solo(rng)[0].stages[0][0].text.split()[:60])
    return [
        Script(
            [
                [
                    BenchRequest(
                        f"Repeat this text exactly, as a JSON string:\n{passage}",
                        96,
                        {"type": "string", "maxLength": 240},
                    )
                ]
            ]
        )
    ]


def explaining(rng: random.Random) -> list[Script]:
    """One stream, greedy, whose answer is new text."""
    topic = rng.choice(["tides", "rust on iron", "bread rising", "thunder", "echoes", "rainbows"])
    schema = {"type": "string", "minLength": 240, "maxLength": 240}
    return [Script([[BenchRequest(f"Explain {topic} in plain words.", 200, schema)]])]


def compare(
    label: str, workload: Callable[[random.Random], list[Script]], on: InProcess, off: InProcess
) -> None:
    seconds: tuple[list[float], list[float]] = ([], [])
    for number in range(ROUNDS):
        for target, times in zip((on, off), seconds, strict=True):
            scripts = workload(random.Random(f"{label} {number}"))
            started = time.perf_counter()
            target.run(scripts)
            times.append(time.perf_counter() - started)
    with_it, without = map(statistics.median, seconds)
    print(
        f"{label}, {workload.__name__}: {with_it:.2f} s, {without:.2f} s without, {without / with_it:.2f}×",
        flush=True,
    )


def techniques(model: str) -> None:
    cases = [
        ("prefix cache", {"prefix_cache": False}, [workloads.agent]),
        ("shared attention", {}, [workloads.shared]),
        ("fast-forward", {"fast_forward": False}, [workloads.extract]),
        ("n-gram drafts", {"draft": None}, [quoting, explaining]),
    ]
    with closing(InProcess(model, {})) as on:
        for label, options, chosen in cases:
            with closing(InProcess(model, options)) as off:
                if not options:
                    off._runtime._backend.context.engine.runner.runner.shares_prefixes = False
                for workload in chosen:
                    compare(label, workload, on, off)


def draft_model(model: str, draft: str) -> None:
    with closing(InProcess(model, {"draft": draft})) as on, closing(InProcess(model, {"draft": None})) as off:
        compare("draft model", explaining, on, off)


if __name__ == "__main__":
    if len(sys.argv) > 2:
        draft_model(*sys.argv[1:])
    else:
        techniques(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct")
