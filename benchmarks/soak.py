"""A bounded soak test of a server that this script starts on loopback, with a small KV pool.

A fifth of the clients disconnect at a random point, and a tenth send a malformed request. The run must end
with no 5xx, no page in use, and flat memory.
"""

import argparse
import asyncio
import json
import random
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
WORDS = ["river", "stone", "market", "winter", "letter", "garden", "engine", "candle", "harbour", "violin"]
TOOL = {"type": "function", "function": {"name": "tally", "parameters": {"type": "object"}}}
MALFORMED = [
    b"",
    b'{"messages": [',
    b"[" * 500,
    b'{"messages": "hello"}',
    b'{"messages": [{"role": "user", "content": "\\ud800"}]}',
    b'{"messages": [{"role": "user", "content": "Hi"}], "n": 100000}',
    b'{"messages": [{"role": "user", "content": "Hi"}], "logit_bias": {"99999999": 1}}',
    b'{"messages": [{"role": "user", "content": "Hi"}], "stream": true, "guided_regex": "(a"}',
]


@dataclass
class Report:
    outcomes: Counter[str] = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)
    megabytes: list[int] = field(default_factory=list)
    """The server's resident memory after each tenth of the requests."""
    metrics: dict[str, float] = field(default_factory=dict)


def random_request(rng: random.Random) -> tuple[str, dict[str, Any]]:
    text = " ".join(rng.choices(WORDS, k=rng.randint(1, 5)))
    body = {"max_tokens": rng.randint(1, 8), "stream": rng.random() < 0.5, "seed": rng.getrandbits(32)}
    chat = body | {"messages": [{"role": "user", "content": text}]}
    schema = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": rng.randint(1, 30)}}
    return rng.choice(
        [
            (COMPLETIONS, body | {"prompt": text, "stop": ["."]}),
            (COMPLETIONS, body | {"prompt": [text, text[::-1]], "echo": True, "logprobs": 2}),
            (COMPLETIONS, body | {"prompt": text, "max_tokens": rng.randint(16, 40), "ignore_eos": True}),
            (CHAT, chat),
            (CHAT, chat | {"n": 3, "priority": rng.randint(-1, 1)}),
            (CHAT, chat | {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}),
            (CHAT, chat | {"structured_outputs": {"choice": rng.sample(WORDS, 3)}, "logprobs": True}),
            (CHAT, chat | {"tools": [TOOL], "tool_choice": "required"}),
        ]
    )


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


async def read_metrics(client: httpx.AsyncClient) -> dict[str, float]:
    totals: dict[str, float] = {}
    for family in text_string_to_metric_families((await client.get("/metrics")).text):
        for sample in family.samples:
            is_5xx = sample.labels.get("status", "").startswith("5") and sample.name.endswith("_total")
            name = "5xx" if is_5xx else sample.name.removeprefix("forkwright_")
            totals[name] = totals.get(name, 0) + sample.value
    return totals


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--at-once", type=int, default=64)
    parser.add_argument("--kv-cache-tokens", default="768")
    parser.add_argument("--seed", type=int, default=0)
    arguments, flags = parser.parse_known_args()
    flags += ["--port", "0", "--kv-cache-tokens", arguments.kv_cache_tokens]
    command = [sys.executable, "-m", "forkwright", "serve", arguments.model, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            url = server.stdout.readline().split()[-1]
            report = asyncio.run(soak(url, arguments.requests, arguments.at_once, arguments.seed))
        finally:
            server.terminate()
    counts = {
        name: report.metrics[name] for name in ("kv_pages", "calls_total", "steps_total", "preemptions_total")
    }
    print(json.dumps({**report.outcomes, **counts}), *report.faults, sep="\n")
    print(f"{len(report.faults)} faults; resident MiB after each tenth: {report.megabytes}")
    sys.exit(bool(report.faults))


if __name__ == "__main__":
    main()
