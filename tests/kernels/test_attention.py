from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from forkwright.kernels.interface import NO_LAYERS, Attention, CacheShape, QueryScaling
from forkwright.kernels.projection import Projection
from forkwright.protocol.errors import EngineError
from forkwright.protocol.step import CacheKind, Chunk, StepPlan
from tests.kernels.support import Bench, cpu, one_chunk, poison, random, reference

CACHE = CacheShape(layers=2, kv_heads=2, head_size=20)
PLAIN = Attention(layer=1, heads=6, scale=0.4)
VARIANTS = [PLAIN, replace(PLAIN, window=70), replace(PLAIN, window=3), replace(PLAIN, soft_cap=1.5)]
VARIANTS += [replace(PLAIN, query_scaling=QueryScaling(0.1, 50))]
SLIDING = replace(PLAIN, window=21, kind=CacheKind.WINDOW)


def attender(kernels, attention=PLAIN, cache=CACHE, sinks=None):
    sinks = None if sinks is None else kernels.vector(sinks)
    frequencies = kernels.vector(0.5 ** torch.arange(cache.head_size // 2))

    def compute(rows):
        queries = kernels.rotate_and_store(rows, kernels.rope_cos_sin(frequencies, 1.1), attention)
        return kernels.attend(queries, attention, sinks)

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
    ("heads", "kv_heads", "head_size"), [(1, 1, 2), (2, 2, 128), (7, 1, 80), (100, 1, 8), (2, 1, 512)]
)
def test_any_heads_match_the_reference(heads, kv_heads, head_size):
    cache, attention = CacheShape(1, kv_heads, head_size), Attention(0, heads, head_size**-0.5)
    ours, theirs = (
        alone(attender(kernels(cache), attention, cache), list(range(90))) for kernels in (cpu, reference)
    )
    assert_close(ours, theirs, atol=1e-3, rtol=0)


@pytest.mark.parametrize("activations", ["int8", "int16"])
def test_an_int8_cache_is_half_the_size_and_close(activations):
    small, large = cpu(CACHE, kv_cache_dtype="int8", activations=activations), cpu(CACHE)
    assert small.page_bytes.full < 0.55 * large.page_bytes.full
    assert_close(
        alone(attender(small), list(range(250))), alone(attender(large), list(range(250))), atol=0.1, rtol=0
    )


@pytest.mark.parametrize("dtype", [None, "int8"])
@pytest.mark.parametrize("attention", VARIANTS)
def test_a_tree_of_forks_in_stale_pages_is_identical_to_each_branch_alone(attention, dtype):
    kernels = cpu(CACHE, threads=3, kv_cache_dtype=dtype)
    attend = attender(kernels, attention)
    poison(kernels)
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


def test_sinks_match_the_reference():
    sinks = torch.tensor([-torch.inf, -3, 0, 2, 9, 100])
    ours, theirs = (
        alone(attender(kernels(CACHE), sinks=sinks), list(range(90))) for kernels in (cpu, reference)
    )
    assert_close(ours, theirs, atol=1e-3, rtol=0)


@pytest.mark.parametrize("full", [NO_LAYERS, CacheShape(1, 1, 64)])
def test_the_window_pool_needs_only_the_pages_in_the_window(full):
    kernels, tokens, pages = cpu(full, window=CACHE), list(range(200)), list(range(13))
    attend = attender(kernels, SLIDING)
    poison(kernels)
    found = [step(attend, Chunk(tokens[:150], 0, pages, window_pages=list(range(50, 63))))]
    kernels.page_memory().window[50:58] = 0xFF
    last = Chunk(tokens[150:], 150, pages, window_pages=[0] * 8 + [58, 4, 3, 2, 1])
    found.append(attend(StepPlan([last], [], [], window_copies=[(59, 4)])))
    assert torch.equal(torch.cat(found), alone(attender(cpu(CACHE), replace(PLAIN, window=21)), tokens))


@pytest.mark.parametrize(
    ("window_pages", "copies"), [([], []), ([200], []), ([-1], []), ([0], [(0, 200)]), ([0], [(0, 1)] * 201)]
)
def test_a_plan_outside_the_window_pool_is_refused(window_pages, copies):
    plan = StepPlan([Chunk([1], 0, [0], window_pages=window_pages)], [], [], window_copies=copies)
    with pytest.raises(EngineError, match=r"The (step|plan) has"):
        attender(cpu(window=CACHE), SLIDING)(plan)


@pytest.mark.parametrize("normed_parts", [1, 3])
def test_a_layer_can_read_the_normed_keys_and_values_of_another(normed_parts):
    def run(kernels):
        frequencies = kernels.vector(0.5 ** torch.arange(3))
        norms = [kernels.vector(random(20, seed=part)) for part in range(normed_parts)]
        queries_only = kernels.matrix(Projection(random(120, 200) / 14))

        def compute(rows):
            cos_sin, projected = kernels.rope_cos_sin(frequencies, 1), kernels.linear(rows, queries_only)
            kernels.rotate_and_store(kernels.norm_heads(rows, norms, 1e-3, PLAIN), cos_sin, PLAIN)
            reader = replace(PLAIN, stores=False)
            queries = kernels.rotate_and_store(
                kernels.norm_heads(projected, norms, 1e-3, reader), cos_sin, reader
            )
            return kernels.attend(queries, reader)

        return Bench(kernels, random(40, 200), compute)(one_chunk(range(40)))

    assert_close(run(cpu(CACHE)), run(reference(CACHE)), atol=2e-3, rtol=0)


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
