"""The soak's second phase: how long a small request waits beside requests at the product of the limits.

Each load is one client that sends its request again and again. Beside it, another sends small requests one at
a time, and times each to its first token. The loads are compared with ordinary requests for as many choices.
"""

import asyncio
import json
import random
import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import httpx

from benchmarks.soak_requests import CHAT, COMPLETIONS, WORDS, read_metrics
from forkwright.server.core.chat import MAX_MESSAGES
from forkwright.server.service import Limits

MAX_RATIO = 5
CHOICES = Limits.max_fan_out
ORDINARY = "ordinary"

_PAUSE_SECONDS = 0.2
_IDLE_POLLS = 600

Request = tuple[str, dict[str, Any]]


class Wait(NamedTuple):
    median: float
    longest: float
    megabytes: int
    """The server's highest resident memory under the load."""
    statuses: set[int]
    """Of the load's own requests."""


def loads(context: int, vocabulary: int) -> dict[str, Callable[[random.Random], Request]]:
    """Each request has fresh text, so that none is answered from the prefix cache."""
    stops = {"stop": [f"{index:02}" + "é" * 254 for index in range(64)]}
    bias = {"logit_bias": {str(token): -0.01 for token in range(vocabulary)}, "presence_penalty": 0.1}
    scores = {"logprobs": True, "top_logprobs": 20}
    fitting = context - 256

    def text(rng: random.Random, words: int) -> str:
        return " ".join(rng.choices(WORDS[:8], k=words))  # These are one token each.

    def chat(rng: random.Random, words: int = 20, turns: int = 1, **more: Any) -> Request:
        messages = [{"role": "user", "content": text(rng, words)} for _ in range(turns)]
        body = {"messages": messages, "n": CHOICES, "max_tokens": 32, "ignore_eos": True, "stream": True}
        return CHAT, body | more

    def prompts(rng: random.Random, words: int, **more: Any) -> Request:
        return COMPLETIONS, {"prompt": [text(rng, words) for _ in range(CHOICES)], "stream": True, **more}

    def schema(rng: random.Random) -> dict[str, Any]:
        names = [f"{rng.choice(WORDS)}{index}" for index in range(2000)]
        properties = {name: {"type": "string", "pattern": "^[a-z]+$"} for name in names}
        return {"guided_json": {"type": "object", "properties": properties, "required": names}}

    return {
        ORDINARY: chat,
        "a 600 kB prompt": lambda rng: chat(rng, 600_000 // 7),
        "a full context": lambda rng: chat(rng, fitting),
        f"{MAX_MESSAGES} messages": lambda rng: chat(rng, 1, MAX_MESSAGES),
        "64 long stop strings": lambda rng: chat(rng, **stops),
        "a bias on every token": lambda rng: chat(rng, **bias),
        "a large schema": lambda rng: chat(rng, **schema(rng)),
        "a huge regex": lambda rng: chat(rng, guided_regex=f"({text(rng, 1)})(?(1)(a{{2000}}){{2000}}|b)"),
        "a full body of prompts": lambda rng: prompts(rng, Limits.max_body_bytes // CHOICES // 8),
        "full contexts, scored": lambda rng: prompts(rng, fitting, echo=True, logprobs=20),
        "all at once": lambda rng: chat(rng, 1, fitting // 8, **stops, **bias, **scores),
    }


async def measure_waits(url: str, seconds: float, seed: int) -> dict[str, Wait]:
    async with httpx.AsyncClient(base_url=url, timeout=None) as client:
        context = (await client.get("/v1/models")).json()["data"][0]["max_model_len"]
        rng = random.Random(seed)
        every = loads(context, await _vocabulary_size(client))
        return {name: await _beside(client, make, rng, seconds) for name, make in every.items()}


async def _vocabulary_size(client: httpx.AsyncClient) -> int:
    """No route states it, but `/detokenize` refuses ids past it."""
    low, high = 1, 2**21
    while low < high:
        middle = (low + high) // 2
        is_known = (await client.post("/detokenize", json={"tokens": [middle]})).is_success
        low, high = (middle + 1, high) if is_known else (low, middle)
    return low


async def _beside(
    client: httpx.AsyncClient, make: Callable[[random.Random], Request], rng: random.Random, seconds: float
) -> Wait:
    statuses: set[int] = set()
    waits, megabytes, end = [], 0, time.monotonic() + seconds
    load = asyncio.create_task(_repeat(client, lambda: make(rng), statuses))
    while time.monotonic() < end:
        await asyncio.sleep(rng.uniform(0, 2 * _PAUSE_SECONDS))
        waits.append(await _time_small_request(client, rng))
        resident = (await read_metrics(client)).get("process_resident_memory_bytes", 0)
        megabytes = max(megabytes, round(resident / 2**20))
    load.cancel()
    with suppress(asyncio.CancelledError):
        await load
    await _until_idle(client)
    return Wait(statistics.median(waits), max(waits), megabytes, statuses)


async def _repeat(client: httpx.AsyncClient, make: Callable[[], Request], statuses: set[int]) -> None:
    while True:
        route, body = make()
        async with client.stream("POST", route, content=json.dumps(body)) as reply:
            statuses.add(reply.status_code)
            async for _ in reply.aiter_raw():
                pass


async def _time_small_request(client: httpx.AsyncClient, rng: random.Random) -> float:
    body = {"messages": [{"role": "user", "content": " ".join(rng.choices(WORDS, k=5))}], "max_tokens": 1}
    started = time.perf_counter()
    (await client.post(CHAT, json=body)).raise_for_status()
    return time.perf_counter() - started


async def _until_idle(client: httpx.AsyncClient) -> None:
    for _ in range(_IDLE_POLLS):
        metrics = await read_metrics(client)
        if not (metrics["running"] or metrics["waiting"] or metrics["kv_pages_in_use"]):
            return
        await asyncio.sleep(0.1)
    raise TimeoutError("The server still works on a request whose client has left")


def report_waits(waits: dict[str, Wait]) -> list[str]:
    """Print the table, and return the faults."""
    usual, faults = waits[ORDINARY], []
    print(f"{'Beside':26}{'median s':>10}{'ratio':>7}{'longest s':>11}{'ratio':>7}{'MiB':>7}  statuses")
    for name, wait in waits.items():
        ratios = wait.median / usual.median, wait.longest / usual.longest
        times = f"{wait.median:10.2f}{ratios[0]:7.1f}{wait.longest:11.2f}{ratios[1]:7.1f}"
        print(f"{name:26}{times}{wait.megabytes:7}  {sorted(wait.statuses)}")
        if max(ratios) > MAX_RATIO:
            faults.append(f"A small request waits {max(ratios):.1f} times as long beside {name}")
        if max(wait.statuses, default=0) >= 500:
            faults.append(f"A request with {name} got status {max(wait.statuses)}")
    return faults
