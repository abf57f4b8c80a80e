from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from forkwright.kernels.interface import Attention, CacheShape
from forkwright.protocol.step import Chunk, StepPlan
from tests.kernels.support import Bench, cpu, one_chunk, random, reference

CACHE = CacheShape(layers=2, kv_heads=2, head_size=20)
PLAIN = Attention(layer=1, heads=6, scale=0.4)
VARIANTS = [PLAIN, replace(PLAIN, window=70), replace(PLAIN, window=3), replace(PLAIN, soft_cap=1.5)]


def attender(kernels, attention=PLAIN, cache=CACHE):
    frequencies = kernels.vector(0.5 ** torch.arange(cache.head_size // 2))

    def compute(rows):
        queries = kernels.rotate_and_store(rows, kernels.rope_cos_sin(frequencies, 1.1), attention)
        return kernels.attend(queries, attention)

    inputs = random(256, (attention.heads + 2 * cache.kv_heads) * cache.head_size)
    inputs[255] = torch.nan
    return Bench(kernels, inputs, compute, pages=200)


def step(attend, *chunks, copies=()):
    return attend(StepPlan(list(chunks), [], list(copies)))


def alone(attend, tokens):
    return step(attend, Chunk(tokens, 0, list(range(199, 183, -1))))


@pytest.mark.parametrize("attention", VARIANTS)
def test_matches_the_reference(attention):
    ours, theirs = (
        alone(attender(kernels(CACHE), attention), list(range(250))) for kernels in (cpu, reference)
    )
    assert_close(ours, theirs, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size"), [(1, 1, 2), (2, 2, 128), (7, 1, 80), (100, 1, 8)]
)
def test_any_heads_match_the_reference(heads, kv_heads, head_size):
    cache, attention = CacheShape(1, kv_heads, head_size), Attention(0, heads, head_size**-0.5)
    ours, theirs = (
        alone(attender(kernels(cache), attention, cache), list(range(90))) for kernels in (cpu, reference)
    )
    assert_close(ours, theirs, atol=1e-3, rtol=0)


def test_an_int8_cache_is_half_the_size_and_close():
    small, large = cpu(CACHE, kv_cache_dtype="int8"), cpu(CACHE)
    assert small.page_bytes.full < 0.55 * large.page_bytes.full
    assert_close(
        alone(attender(small), list(range(250))), alone(attender(large), list(range(250))), atol=0.1, rtol=0
    )


@pytest.mark.parametrize("dtype", [None, "int8"])
@pytest.mark.parametrize("attention", VARIANTS)
def test_a_tree_of_forks_in_stale_pages_is_identical_to_each_branch_alone(attention, dtype):
    kernels = cpu(CACHE, threads=3, kv_cache_dtype=dtype)
    attend = attender(kernels, attention)
    kernels.pool.memory[:] = 0xFF  # As a float, this is not a number.
    trunk, limbs = list(range(80)), [list(range(100, 170)), list(range(170, 240))]
    step(attend, Chunk(trunk[:13], 0, [9]))
    step(attend, Chunk(trunk[13:], 13, [9, 3, 7, 1, 5]))
    tables = [[9, 3, 7, 1, 5, *range(first, first + 5)] for first in (10, 20)]
    step(attend, *(Chunk(limb, 80, table) for limb, table in zip(limbs, tables, strict=True)))

    # Leaves share their limb's whole pages, and copy its last, which is partly written.
    leaves = [Chunk([leaf] * (1 + leaf % 3), 150, [*tables[leaf // 5][:-1], 30 + leaf]) for leaf in range(10)]
    together = step(attend, *leaves, copies=[(tables[leaf // 5][-1], 30 + leaf) for leaf in range(10)])

    single = attender(cpu(CACHE, threads=1, kv_cache_dtype=dtype), attention)
    apart = [
        alone(single, trunk + limbs[leaf // 5] + chunk.tokens)[150:] for leaf, chunk in enumerate(leaves)
    ]
    assert torch.equal(together, torch.cat(apart))


def test_sums_cannot_overflow_when_every_key_and_value_is_the_same():
    cache, attention = CacheShape(1, 1, 64), Attention(0, 1, 0.125)
    kernels = cpu(cache)
    still = kernels.vector(torch.zeros(32))

    def compute(rows):
        return kernels.attend(
            kernels.rotate_and_store(rows, kernels.rope_cos_sin(still, 1), attention), attention
        )

    found = Bench(kernels, torch.ones(1, 192), compute)(one_chunk([0] * 200))
    assert_close(found, torch.ones(200, 64), atol=1e-3, rtol=0)


def test_a_nan_token_affects_only_later_positions():
    attend = attender(cpu(CACHE))
    attended = alone(attend, [1, 2, 3, 255, 4])
    assert torch.equal(attended[:3], alone(attend, [1, 2, 3]))
    assert attended[3:].isnan().all()
