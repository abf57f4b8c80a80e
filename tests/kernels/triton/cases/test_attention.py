from dataclasses import replace
from random import Random

import pytest
import torch

from forkwright.kernels.interface import Attention, CacheShape
from forkwright.protocol.step import Chunk, Pools, StepPlan
from tests.kernels.support import random
from tests.kernels.triton.support import DTYPES, Bench, assert_near, one_of, reference, triton

CACHE = CacheShape(layers=2, kv_heads=2, head_size=20)
PLAIN = Attention(layer=1, heads=6, scale=0.3)


def attender(kernels, cache, attention, pages=64):
    frequencies = kernels.vector(0.5 ** torch.arange(cache.head_size // 2))

    def compute(rows):
        queries = kernels.rotate_and_store(rows, kernels.rope_cos_sin(frequencies, 1.1), attention)
        return kernels.attend(queries, attention)

    return Bench(
        kernels, random(256, (attention.heads + 2 * cache.kv_heads) * cache.head_size), compute, pages
    )


def pair(cache=CACHE, attention=PLAIN, **options):
    ours = triton(cache, attention.heads, **options)
    return ours, attender(ours, cache, attention), attender(reference(cache), cache, attention)


def ragged_steps(attend):
    """Prompts that end inside pages, then a decode, a fork that copies its page, and a new prompt."""
    first = attend(Chunk(list(range(19)), 0, [9, 3]), Chunk([30, 31], 0, [7]))
    chunks = Chunk([40], 19, [9, 3]), Chunk([41, 42], 17, [9, 5]), Chunk([43, 44, 45], 0, [1])
    return torch.cat([first, attend(*chunks, copies=[(3, 5)])])


@pytest.mark.parametrize("dtype", DTYPES)
def test_ragged_batches_in_shuffled_stale_pages(dtype):
    _, ours, theirs = pair(dtype=dtype)
    assert_near(ragged_steps(ours), ragged_steps(theirs), dtype)


@pytest.mark.parametrize("dtype", one_of(torch.float16))
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size"), [(2, 2, 64), (7, 1, 80), (4, 1, 128), (2, 1, 256), (71, 1, 8)]
)
def test_any_heads(heads, kv_heads, size, dtype):
    _, ours, theirs = pair(CacheShape(1, kv_heads, size), Attention(0, heads, size**-0.5), dtype=dtype)
    for chunk in (Chunk([1, 2, 3], 0, [5]), Chunk([4], 3, [5])):
        assert_near(ours(chunk), theirs(chunk), dtype)


def with_history(attention, dtype):
    """Random keys and values in both pools, which is quicker than interpreting a long prompt."""
    kernels, theirs = triton(CACHE, attention.heads, dtype), reference(CACHE)
    benches = attender(kernels, CACHE, attention), attender(theirs, CACHE, attention)
    history = random(64, CACHE.layers, 16, 2, CACHE.kv_heads, CACHE.head_size, seed=1).to(dtype)
    theirs.page_memory().full.view(torch.float32).copy_(history.flatten(1))
    kernels.page_memory().full.view(dtype).copy_(history.permute(0, 1, 3, 4, 2, 5).flatten(1))
    return benches


@pytest.mark.parametrize("dtype", one_of(torch.float32))
@pytest.mark.parametrize(
    "attention", [PLAIN, replace(PLAIN, window=90, soft_cap=1.5), replace(PLAIN, window=3)], ids=str
)
def test_long_contexts_are_split_and_nested_forks_share_their_prefixes(attention, dtype):
    ours, theirs = with_history(attention, dtype)
    pages = Random(0).sample(range(64), 64)
    long = Chunk([7], 390, pages[:25])
    limbs = [pages[:5] + pages[30:34], pages[:5] + pages[40:44]]
    leaves = [Chunk([leaf] * (1 + leaf % 2), 147, [*limbs[leaf // 2], pages[50 + leaf]]) for leaf in range(4)]
    for chunks in ([long], [leaves[2], long, leaves[0], leaves[3], leaves[1]]):
        assert_near(ours(*chunks), theirs(*chunks), dtype)


@pytest.mark.parametrize("dtype", one_of(torch.bfloat16))
@pytest.mark.parametrize(("kind", "error"), [("int8", 0.01), ("fp8", 0.05)])
def test_an_eight_bit_cache_is_small_and_close(kind, error, dtype):
    kernels, ours, theirs = pair(dtype=dtype, kv_cache_dtype=kind)
    assert kernels.page_bytes.full <= 0.6 * triton(CACHE, 2, torch.float16).page_bytes.full
    expected = ragged_steps(theirs)
    assert (ragged_steps(ours) - expected).norm() < (error + 4 * torch.finfo(dtype).eps) * expected.norm()


def test_fp8_is_e4m3_with_a_scale_for_each_head():
    cache, attention = CacheShape(1, 1, 256), Attention(0, 1, 1.0)
    kernels = triton(cache, kv_cache_dtype="fp8")
    values = (random(256) * 2.0 ** -(torch.arange(256) % 16)).clamp(-1, 1).half().float() * 256
    values[0] = 448
    frequencies = kernels.vector(torch.zeros(128))

    def compute(rows):
        return kernels.attend(
            kernels.rotate_and_store(rows, kernels.rope_cos_sin(frequencies, 1), attention), attention
        )

    attended = Bench(kernels, values.repeat(1, 3), compute)(Chunk([0], 0, [2]))
    torch.testing.assert_close(attended[0], values.to(torch.float8_e4m3fn).float(), rtol=1e-6, atol=0)


def test_pages_past_what_32_bits_can_address():
    """On the CPU the pool takes memory only where it is written."""
    cache, attention = CacheShape(1024, 1, 32), Attention(1023, 1, 0.2)
    kernels = triton(cache, kv_cache_dtype="int8")
    frequencies = kernels.vector(torch.ones(16))
    table, outputs = kernels.vocabulary_matrix(random(4, 96)), []

    def forward():
        queries = kernels.rotate_and_store(
            kernels.embed(table), kernels.rope_cos_sin(frequencies, 1), attention
        )
        outputs.append(kernels.attend(queries, attention))
        return outputs[-1]

    last = 2**31 // kernels.page_bytes.full + 1
    runner = kernels.runner(forward, lambda rows: rows, Pools(last + 1, 0, 0))
    for page in (0, last):
        runner.forward(StepPlan([Chunk([1, 2], 0, [page])], [], []))
    assert torch.equal(*outputs)
    assert torch.equal(*(kernels.page_memory().full[page, -128:][:8] for page in (0, last)))
