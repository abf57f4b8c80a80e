"""Two pools on the CPU: the runner's own, and the one that takes what it evicts."""

import asyncio
import random

import numpy as np
import pytest
import torch

import forkwright as fw
from forkwright.kernels import tensor_pool
from forkwright.kernels.host_tier import HostTier
from forkwright.protocol.step import PAGE_TOKENS, CacheKind, Chunk, LogitsRequest, Pools, StepPlan
from forkwright.runtime.engine.engine import Engine
from tests.runtime.fake_model import GROUPS, Continuation, FakeRunner, layout_of
from tests.runtime.models.support import load, save_tiny


@fw.program
def carry_on(s, text):
    s += text
    s += fw.gen("more", max_tokens=4, temperature=0, logprobs=True)
    return s.details("more").logprobs


def test_an_evicted_prompt_is_restored_and_gives_the_same_bits(model_name, prose):
    texts = [prose(70, start) for start in (0, 200, 400)]
    with fw.Runtime(
        model_name, device="cpu", threads=1, kv_cache_tokens=96, host_cache_tokens=256
    ) as runtime:
        first = [runtime.run(carry_on(text)) for text in texts]
        again = [runtime.run(carry_on(text)) for text in texts]
        assert runtime.stats().pages_in_use == 0
    assert [result.value for result in again] == [result.value for result in first]
    assert all(result.usage.computed_tokens > 70 for result in first)
    assert all(result.usage.computed_tokens < 8 for result in again)


@pytest.mark.parametrize("groups", GROUPS)
@pytest.mark.parametrize(("seed", "kind"), list(enumerate([torch.from_numpy, np.asarray] * 4)))
def test_crowds_that_swap_and_preempt_read_their_own_pages(seed, kind, groups, monkeypatch):
    monkeypatch.setattr(tensor_pool, "_SLAB_BYTES", 3 * 8 * PAGE_TOKENS)
    rng = random.Random(seed)
    runner = FakeRunner(layout_of(groups, 10, states=5, host_pages=rng.choice([1, 4, 30])))
    memory = Pools(*(kind(pool.view("uint8")) for pool in runner.pools))
    engine = Engine(HostTier(runner, memory, runner.cache_layout), rng.choice([7, 64]))
    stems = [rng.choices(range(5), k=80) for _ in range(4)]
    jobs = [Continuation(rng.choice(stems)[: rng.randint(1, 80)], rng.randint(1, 30)) for _ in range(60)]

    async def client(own):
        for job in own:
            await engine.complete(job)
            engine.release(job.sequence)

    async def crowd():
        serving = asyncio.create_task(engine.serve())
        await asyncio.gather(*(client(jobs[first::5]) for first in range(5)))
        serving.cancel()

    asyncio.run(crowd())
    assert all(job.is_right() for job in jobs)
    assert any(plan.page_moves for plan in runner.plans)
    assert not any(pool.in_use for pool in engine.scheduler.cache.pools)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"), torch.bfloat16)


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
def test_a_page_survives_the_round_trip(tiny, kernels):
    runner = load(tiny, kv_cache_tokens=32, host_cache_tokens=16, device="cpu", threads=1, kernels=kernels)

    def step(chunk, *moves):
        runner.forward(StepPlan([chunk], [len(chunk.tokens) - 1], [], page_moves=moves))
        return runner.sample([LogitsRequest(top=3)])

    step(Chunk([1, 2, 3], 0, [0]))
    expected = step(Chunk([4], 3, [0]))
    step(Chunk([9, 9, 9], 0, [0]), (CacheKind.FULL, 0, 2))
    assert step(Chunk([4], 3, [1]), (CacheKind.FULL, 2, 1)) == expected


def test_a_host_pool_past_the_memory_is_refused(tiny):
    with pytest.raises(fw.InputError, match="host_cache_tokens"):
        load(tiny, host_cache_tokens=10**15)
