"""A bounded soak test of servers that this script starts on loopback.

In the first phase, on a small KV pool, a fifth of the clients disconnect at a random point and a tenth send a
malformed request. It must end with no 5xx, no page in use, and flat memory. The second is in `soak_limits`.
"""

import argparse
import asyncio
import json
import random
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import httpx

from benchmarks.soak_limits import measure_waits, report_waits
from benchmarks.soak_requests import CHAT, MALFORMED, random_request, read_metrics


@dataclass
class Report:
    outcomes: Counter[str] = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)
    megabytes: list[int] = field(default_factory=list)
    """The server's resident memory after each tenth of the requests."""
    metrics: dict[str, float] = field(default_factory=dict)


async def send_one(client: httpx.AsyncClient, rng: random.Random, report: Report) -> None:
    route, body = random_request(rng)
    kind = rng.choices(["left", "malformed", "answered"], [2, 1, 7])[0]
    report.outcomes[kind] += 1
    if kind == "left":
        await disconnect(client, route, body | {"max_tokens": 200, "ignore_eos": True}, rng, report)
    elif kind == "malformed":
        check_response(await client.post(CHAT, content=rng.choice(MALFORMED)), 400, report)
    else:
        check_response(await client.post(route, json=body), 200, report)


async def disconnect(
    client: httpx.AsyncClient, route: str, body: dict[str, Any], rng: random.Random, report: Report
) -> None:
    """Disconnect after up to a few seconds or a few chunks: while queued, compiling, in prefill or decode."""
    chunks = rng.randint(1, 5)
    with suppress(TimeoutError):
        async with (
            asyncio.timeout(10 ** rng.uniform(-3, 0.7)),
            client.stream("POST", route, json=body) as reply,
        ):
            if reply.status_code != 200:
                report.faults.append(f"{reply.status_code}: {await reply.aread()!r}")
                return
            async for _ in reply.aiter_raw():
                if not (chunks := chunks - 1):
                    return


def check_response(reply: httpx.Response, status: int, report: Report) -> None:
    is_stream = reply.headers["content-type"].startswith("text/event-stream")
    if reply.status_code != status or (is_stream and not reply.text.endswith("data: [DONE]\n\n")):
        report.faults.append(f"{reply.status_code}: {reply.text[-300:]}")


async def soak(
    url: str, requests: int, at_once: int, seed: int, headers: dict[str, str] | None = None
) -> Report:
    report, numbers = Report(), iter(range(1, requests + 1))
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)

    async def work(client: httpx.AsyncClient) -> None:
        for number in numbers:
            await send_one(client, random.Random(f"{seed} {number}"), report)
            if number % max(requests // 10, 1) == 0:
                resident = (await read_metrics(client)).get("process_resident_memory_bytes", 0)
                report.megabytes.append(round(resident / 2**20))

    async with httpx.AsyncClient(base_url=url, headers=headers, timeout=300, limits=limits) as client:
        await asyncio.gather(*[work(client) for _ in range(at_once)])
        for _ in range(50):  # The engine notices the last disconnects a step later.
            report.metrics = await read_metrics(client)
            if not (
                held := [name for name in ("kv_pages_in_use", "running", "waiting") if report.metrics[name]]
            ):
                break
            await asyncio.sleep(0.1)
    report.faults += [
        f"{name} is {report.metrics[name]}" for name in (*held, "5xx") if report.metrics.get(name)
    ]
    return report


@contextmanager
def serving(model: str, flags: list[str]) -> Iterator[str]:
    command = [sys.executable, "-m", "forkwright", "serve", model, "--port", "0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            yield server.stdout.readline().split()[-1]
        finally:
            server.terminate()


def print_report(report: Report) -> None:
    names = ("kv_pages", "calls_total", "steps_total", "preemptions_total")
    print(json.dumps({**report.outcomes, **{name: report.metrics[name] for name in names}}))
    print(f"Resident MiB after each tenth: {report.megabytes}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=2000, help="In the first phase. 0 skips it.")
    parser.add_argument("--at-once", type=int, default=64)
    parser.add_argument("--kv-cache-tokens", default="768", help="In the first phase.")
    parser.add_argument("--seconds", type=float, default=15, help="For each load of the second. 0 skips it.")
    parser.add_argument("--seed", type=int, default=0)
    arguments, flags = parser.parse_known_args()
    faults = []
    if arguments.requests:
        with serving(arguments.model, [*flags, "--kv-cache-tokens", arguments.kv_cache_tokens]) as url:
            report = asyncio.run(soak(url, arguments.requests, arguments.at_once, arguments.seed))
        print_report(report)
        faults += report.faults
    if arguments.seconds:
        with serving(arguments.model, flags) as url:
            faults += report_waits(asyncio.run(measure_waits(url, arguments.seconds, arguments.seed)))
    print(*faults, f"{len(faults)} faults", sep="\n")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
