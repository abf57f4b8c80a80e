"""What the scheduler and the cache cost for each token, as the queue and the cache grow. No model runs.

python benchmarks/scheduler.py
"""

import random
import time

from forkwright.protocol.step import PAGE_TOKENS, CacheLayout, Pools
from forkwright.runtime.engine.scheduler import Scheduler
from forkwright.runtime.engine.sequence import Sequence

SHARED, OWN, OUTPUT = 200, 60, 32
CASES = [(100, 100_000), (1000, 100_000), (10_000, 100_000), (100, 10_000), (100, 1_000_000)]


def arrive(scheduler: Scheduler, prefixes: list[list[int]], rng: random.Random) -> None:
    tokens = rng.choice(prefixes) + rng.choices(range(50_000), k=OWN)
    scheduler.add(Sequence(tokens, len(tokens) - 1))


def step(scheduler: Scheduler) -> int:
    """Run one step, and return how many tokens it computed."""
    chunks = scheduler.schedule().chunks
    for sequence, chunk in chunks.items():
        if chunk.start + len(chunk.tokens) == len(sequence.tokens):
            sequence.tokens.append(7)
            sequence.wanted_from += 1
        scheduler.commit(sequence, chunk)
        if len(sequence.tokens) == SHARED + OWN + OUTPUT:
            scheduler.release(sequence)
    return sum(len(chunk.tokens) for chunk in chunks.values())


def microseconds_per_token(queued: int, cached_tokens: int, steps: int = 300) -> float:
    """Measured with the queue kept at its length and the cache full, so that every new page evicts one."""
    rng = random.Random(0)
    scheduler = Scheduler(CacheLayout(Pools(cached_tokens // PAGE_TOKENS, 0, 0)), step_tokens=256)
    prefixes = [rng.choices(range(50_000), k=SHARED) for _ in range(8)]
    while scheduler.cache.pool.cached < 0.98 * scheduler.cache.pool.total:
        filler = Sequence(rng.choices(range(50_000), k=256), 255)
        scheduler.add(filler)
        chunk = scheduler.schedule().chunks[filler]
        filler.wanted_from += 1
        scheduler.commit(filler, chunk)
        scheduler.release(filler)
    seconds, tokens = 0.0, 0
    for _ in range(steps):
        while len(scheduler.waiting) < queued:
            arrive(scheduler, prefixes, rng)
        started = time.process_time()
        tokens += step(scheduler)
        seconds += time.process_time() - started
    return 1e6 * seconds / tokens


if __name__ == "__main__":
    for queued, cached in CASES:
        cost = microseconds_per_token(queued, cached)
        print(f"{queued:>6} queued, {cached:>9,} cached: {cost:.1f} µs a token")
