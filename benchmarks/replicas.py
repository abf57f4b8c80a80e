"""Replicas as real processes on loopback: routing, a replica's death, and split prefill.

    python -m benchmarks.replicas [routing] [death] [split] [--model MODEL]

Each check prints its figures, and fails if it misses its target.
"""

import argparse
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import cycle
from pydoc_data.topics import topics

import httpx
import psutil

import forkwright as fw
from forkwright.programs.client import Client
from forkwright.protocol.step import PAGE_TOKENS
from forkwright.runtime.options import RuntimeOptions
from forkwright.server.replicas.cluster import start
from forkwright.server.replicas.config import ReplicaConfig
from forkwright.server.replicas.routing import Router
from tests.polling import eventually
from tests.server.support import COMPLETIONS, metric
from tests.serving import serving

WORDS = [word for word in " ".join(topics.values()).split() if word.isalpha() and word.islower()]
PREFIXES, PREFIXES_HELD, PREFIX_WORDS = 8, 5, 300


def text(seed, words):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


@fw.program
def ask(s, document, question, tokens):
    s += document + "\n" + question
    s += fw.gen("answer", max_tokens=tokens, ignore_eos=True)
    return s.details("answer").token_ids


class SwitchableRouter(Router):
    """A router that can switch to round-robin, so that one set of replicas measures both policies."""

    round_robin = None

    def choose(self, hashes, loads):
        return next(self.round_robin) if self.round_robin else super().choose(hashes, loads)


def hit_rate(client, calls, concurrency, salt):
    results = list(client.map(calls, concurrency=concurrency, cache_salt=salt, temperature=0))
    assert not any(result.error for result in results)
    usages = [result.usage for result in results]
    return sum(usage.cached_tokens for usage in usages) / sum(usage.prompt_tokens for usage in usages)


def routing(arguments):
    documents = [text(number, PREFIX_WORDS) for number in range(PREFIXES)]
    order = random.Random(arguments.seed).choices(documents, k=arguments.requests)
    calls = [ask(document, text(f"question {number}", 4), 2) for number, document in enumerate(order)]
    with fw.Runtime(arguments.model, device="cpu") as runtime:
        unlimited = hit_rate(runtime, calls, 8, "unlimited")
        longest = max(runtime.run(call, cache_salt="unlimited").usage.prompt_tokens for call in calls[:32])
    pool = PREFIXES_HELD * (longest + PAGE_TOKENS)
    print(f"{len(calls)} requests, prompts of up to {longest} tokens, pools of {pool} tokens")
    print(f"one unlimited pool: hit rate {unlimited:.3f}")
    config = ReplicaConfig(RuntimeOptions(device="cpu", kv_cache_tokens=pool), 2, 0, None)
    router = SwitchableRouter()
    backend, is_met = start(arguments.model, config, router), True
    with Client(backend) as client:
        for policy, concurrency in (("prefix", 1), ("prefix", 8), ("round-robin", 8)):
            router.round_robin = cycle(range(2)) if policy == "round-robin" else None
            before, began = Counter(backend.dispatcher.placed), time.perf_counter()
            rate = hit_rate(client, calls, concurrency, f"{policy} {concurrency}")
            share = max((Counter(backend.dispatcher.placed) - before).values()) / len(calls)
            print(
                f"{policy}, {concurrency} at once: hit rate {rate:.3f} ({rate / unlimited:.0%} of unlimited),"
                f" larger share {share:.0%}, {time.perf_counter() - began:.1f} s"
            )
            is_met &= policy == "round-robin" or (rate >= 0.9 * unlimited and share <= 0.65)
    return is_met


def replica_processes(server):
    for process in psutil.Process(server.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if "ServeReplica" in "".join(process.cmdline()):
                yield process


def outcome(http, url, number):
    """Send request `number` and describe how it ended: in turn unstreamed, streamed and by `fw.connect`."""
    prompt = text(number, 10)
    if number % 3 == 2:
        with fw.connect(url) as client:
            try:
                list(client.stream(ask(prompt, "", 24)))
            except fw.UnreachableError:
                return "program: UnreachableError"
        return "program: done"
    body = {"prompt": prompt, "max_tokens": 24, "ignore_eos": True, "stream": number % 3 == 1}
    response = http.post(COMPLETIONS, json=body)
    if not body["stream"] or response.status_code != 200:
        return f"whole: {response.status_code}"
    if '"code":"unavailable"' in response.text:
        return "stream: unavailable"
    assert response.text.rstrip().endswith("[DONE]"), response.text
    return "stream: done"


def death(arguments):
    def work(numbers):
        for number in numbers:
            began = time.perf_counter()
            outcomes.append((outcome(http, url, number), time.perf_counter() - began))
            if is_over:
                break

    def seconds_until(replicas_up):
        while metric(http, "replica_up") != replicas_up and time.perf_counter() < killed + 120:
            time.sleep(0.05)
        return time.perf_counter() - killed

    outcomes, is_over = [], False
    with (
        serving(arguments.model, "--replicas", "2") as (server, url),
        httpx.Client(base_url=url, timeout=60) as http,
        ThreadPoolExecutor(12) as threads,
    ):
        workers = [threads.submit(work, range(first, 12_000, 12)) for first in range(12)]
        try:
            eventually(lambda: len(outcomes) >= 24 or any(worker.done() for worker in workers))
            next(replica_processes(server)).kill()
            killed = time.perf_counter()
            noticed, back = seconds_until(1), seconds_until(2)
            before = [metric(http, "replica_requests_total", replica=replica) for replica in "01"]
            enough = len(outcomes) + 36
            eventually(lambda: len(outcomes) >= enough or any(worker.done() for worker in workers))
        finally:
            is_over = True
        for worker in workers:
            worker.result()
        since = [metric(http, "replica_requests_total", replica=str(each)) - before[each] for each in (0, 1)]
    counts = Counter(kind for kind, _ in outcomes)
    print(f"noticed after {noticed:.2f} s, back after {back:.1f} s, and then shared {since}")
    print(f"{dict(sorted(counts.items()))}; the slowest took {max(took for _, took in outcomes):.1f} s")
    return all(since) and {kind for kind in counts if "whole" in kind} <= {"whole: 200", "whole: 503"}


def split(arguments):
    calls = [ask(text(words, words), "So", 16) for words in (3, 14, 15, 16, 17, 100, 1000)]
    with fw.Runtime(arguments.model, device="cpu") as runtime:
        expected = [result.value for result in runtime.map(calls, seed=1)]
    with serving(arguments.model, "--prefill-replicas", "1") as (_, url), fw.connect(url) as client:
        results = list(client.map(calls, seed=1))
    same = sum(result.value == tokens for result, tokens in zip(results, expected, strict=True))
    left = [each.usage.prompt_tokens - each.usage.cached_tokens for each in results]
    print(f"{same} of {len(calls)} give one engine's tokens; prompt tokens left to the decoder: {left}")
    return same == len(calls) and max(left) <= PAGE_TOKENS


def main():
    checks = {check.__name__: check for check in (routing, death, split)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", help=f"Of {', '.join(checks)}. By default, all.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=160)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    missed = [name for name in arguments.checks or checks if not checks[name](arguments)]
    sys.exit(f"Missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
