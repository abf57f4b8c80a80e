"""The command's options, and its report."""

import json
import random
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict, astuple
from typing import Annotated, Any, Protocol

import typer

from forkwright.cli.bench.figures import Figures, Timing
from forkwright.cli.bench.workloads import WORKLOADS, BenchRequest, Script
from forkwright.cli.options import with_runtime_flags
from forkwright.protocol.errors import InputError

BENCH_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Target(Protocol):
    name: str

    def run(self, scripts: list[Script]) -> list[Timing] | None:
        """Run the scripts at the same time, or return None if this target cannot."""

    def close(self) -> None: ...


@with_runtime_flags
def bench(
    model: Annotated[str, typer.Option(help="A hub name or a folder, run in this process.")] = BENCH_MODEL,
    url: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="Time these OpenAI-compatible servers instead.")
    ] = None,
    workloads: Annotated[str, typer.Option(help=f"Any of {', '.join(WORKLOADS)}; or all.")] = "solo,shared",
    baseline: Annotated[bool, typer.Option(help="In process, time transformers' generate too.")] = True,
    seed: Annotated[
        int | None, typer.Option(help="Fixes the text, which is otherwise new each time.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
    *,
    runtime: dict[str, Any],
) -> None:
    """Time program workloads, in this process or on a server."""
    names = list(WORKLOADS) if workloads == "all" else [name.strip() for name in workloads.split(",")]
    if unknown := [name for name in names if name not in WORKLOADS]:
        raise InputError(f"Unknown workload {unknown[0]!r}: choose from {', '.join(WORKLOADS)}")
    with ExitStack() as stack:
        opened = _servers(url) if url else _local_targets(model, runtime, baseline)
        targets = [stack.enter_context(closing(target)) for target in opened]
        rows = list(_measure(targets, names, random.Random(seed)))
    if as_json:
        print(json.dumps([asdict(row) for row in rows], indent=2))
    else:
        _print_table(rows)


def _servers(urls: list[str]) -> Iterator[Target]:
    from forkwright.cli.bench.over_http import OverHttp

    return map(OverHttp, urls)


def _local_targets(model: str, runtime: dict[str, Any], baseline: bool) -> Iterator[Target]:
    from forkwright.cli.bench.baseline import Baseline
    from forkwright.cli.bench.in_process import InProcess

    yield InProcess(model, runtime)
    if baseline:
        yield Baseline(model)


def _measure(targets: list[Target], names: list[str], rng: random.Random) -> Iterator[Figures]:
    for target in targets:
        target.run([Script([[BenchRequest("Warm up.", 4)]])])
        target.run([Script([[BenchRequest("Ready?", 16, {"type": "boolean"})]])])
    for name in names:
        scripts = WORKLOADS[name](rng)
        for target in targets:
            typer.echo(f"Running {name} on {target.name}", err=True)
            started = time.perf_counter()
            if timings := target.run(scripts):
                yield Figures.of(name, target.name, time.perf_counter() - started, timings)


def _print_table(rows: list[Figures]) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    rates = ["output\ntok/s", "prefill\ntok/s", "decode\ntok/s"]
    latencies = [f"{kind} ms\nP{percent}" for kind in ("first", "gap") for percent in (50, 99)]
    numbers = [Column(title, justify="right") for title in ("seconds", "speed-up", *rates, *latencies)]
    table = Table("workload", "target", *numbers, box=None)
    for row in rows:
        slowest = max(other.seconds for other in rows if other.workload == row.workload)
        figures = [f"{figure:,.1f}" for figure in astuple(row)[3:]]
        table.add_row(
            row.workload, row.target, f"{row.seconds:.2f}", f"{slowest / row.seconds:.1f}×", *figures
        )
    Console(width=140, markup=False).print(table)
