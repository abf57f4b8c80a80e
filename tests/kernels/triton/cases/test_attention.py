from dataclasses import replace
from random import Random

import pytest
import torch

from forkwright.kernels.interface import ABSENT_PAGE, NO_LAYERS, Attention, CacheShape, QueryScaling
from forkwright.kernels.projection import Projection
from forkwright.protocol.errors import EngineError
from forkwright.protocol.step import CacheKind, Chunk, Pools, StepPlan
from tests.kernels.support import random
from tests.kernels.triton.support import DTYPES, Bench, assert_near, one_of, reference, triton

CACHE = CacheShape(layers=2, kv_heads=2, head_size=20)
PLAIN = Attention(layer=1, heads=6, scale=0.3)
SLIDING = replace(PLAIN, window=90, kind=CacheKind.WINDOW)


def attender(kernels, cache, attention, sinks=None):
    frequencies = kernels.vector(0.5 ** torch.arange(cache.head_size // 2))
    sinks = None if sinks is None else kernels.vector(sinks)

    def compute(rows):
        queries = kernels.rotate_and_store(rows, kernels.rope_cos_sin(frequencies, 1.1), attention)
        return kernels.attend(queries, attention, sinks)

    return Bench(kernels, random(64, (attention.heads + 2 * cache.kv_heads) * cache.head_size), compute)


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
    ("heads", "kv_heads", "size"), [(2, 2, 64), (7, 1, 80), (4, 1, 128), (2, 1, 512), (71, 1, 8)]
)
def test_any_heads(heads, kv_heads, size, dtype):
    _, ours, theirs = pair(CacheShape(1, kv_heads, size), Attention(0, heads, size**-0.5), dtype=dtype)
    for chunk in (Chunk([1, 2, 3], 0, [5]), Chunk([4], 3, [5])):
        assert_near(ours(chunk), theirs(chunk), dtype)


def with_history(attention, dtype, sinks):
    """Random keys and values in all but page 0, which is quicker than interpreting a long prompt."""
    full, window = (CACHE, NO_LAYERS) if attention.kind == CacheKind.FULL else (NO_LAYERS, CACHE)
    kernels, theirs = triton(full, attention.heads, dtype, window=window), reference(full, window)
    benches = [attender(each, CACHE, attention, sinks) for each in (kernels, theirs)]
    history = random(63, CACHE.layers, 16, 2, CACHE.kv_heads, CACHE.head_size, seed=1).to(dtype)
    theirs.page_memory()[attention.kind][1:].view(torch.float32).copy_(history.flatten(1))
    kernels.page_memory()[attention.kind][1:].view(dtype).copy_(history.permute(0, 1, 3, 4, 2, 5).flatten(1))
    return benches


def windowed(tokens, start, pages):
    """A chunk whose pages behind `SLIDING`'s window are freed."""
    freed = max(start + 1 - SLIDING.window, 0) // 16
    return Chunk(tokens, start, pages, window_pages=[0] * freed + pages[freed:])


@pytest.mark.parametrize("dtype", one_of(torch.float32))
@pytest.mark.parametrize(
    ("attention", "sinks"),
    [(PLAIN, random(6) * 4), (replace(SLIDING, soft_cap=1.5), None), (replace(PLAIN, window=3), None)],
    ids=["sinks", "window pool", "window in the full pool"],
)
def test_long_contexts_are_split_and_nested_forks_share_their_prefixes(attention, sinks, dtype):
    ours, theirs = with_history(attention, dtype, sinks)
    pages = Random(0).sample(range(1, 64), 63)
    long = windowed([7], 390, pages[:25])
    limbs = [pages[:5] + pages[30:34], pages[:5] + pages[40:44]]
    leaves = [
        windowed([leaf] * (1 + leaf % 2), 147, [*limbs[leaf // 2], pages[50 + leaf]]) for leaf in range(4)
    ]
    for chunks in ([long], [leaves[2], long, leaves[0], leaves[3], leaves[1]]):
        assert_near(ours(*chunks), theirs(*chunks), dtype)


def two_groups(kernels):
    """A window layer of narrow heads, a full one of wide heads, and one that reads the first's cache."""
    sliding = Attention(0, 2, 0.4, window=5, kind=CacheKind.WINDOW)
    full = Attention(0, 3, 0.2, query_scaling=QueryScaling(beta=0.5, interval=4))
    layers = [(sliding, 6, 8, 3), (full, 5, 24, 1), (replace(sliding, stores=False), 2, 8, 2)]
    loaded = [
        (
            attention,
            kernels.matrix(Projection(random(heads * size, 16, seed=heads) / 4)),
            [kernels.vector(random(size, seed=seed)) for seed in range(norms)],
            kernels.matrix(Projection(random(16, attention.heads * size) / 8)),
        )
        for attention, heads, size, norms in layers
    ]
    frequencies = kernels.vector(torch.tensor([1, 0.3]))

    def compute(rows):
        for attention, project, norms, output in loaded:
            projected = kernels.norm_heads(kernels.linear(rows, project), norms, 0.1, attention)
            queries = kernels.rotate_and_store(projected, kernels.rope_cos_sin(frequencies, 1), attention)
            rows = kernels.linear(kernels.attend(queries, attention), output, rows)
        return rows

    return Bench(kernels, random(8, 16), compute, Pools(8, 4, 0))


TWO_GROUPS = {"cache": CacheShape(1, 1, 24), "window": CacheShape(1, 2, 8)}


@pytest.mark.parametrize("dtype", one_of(torch.float32))
def test_each_group_has_its_own_heads_pages_and_copies(dtype):
    def steps(run):
        prompt = run(Chunk([0, 1, 2], 0, [6], window_pages=[0]))
        forks = Chunk([3], 3, [6], window_pages=[0]), Chunk([4, 5], 2, [2], window_pages=[3])
        return torch.cat([prompt, run(*forks, copies=[(6, 2)], window_copies=[(0, 3)])])

    ours, theirs = triton(heads=3, dtype=dtype, **TWO_GROUPS), reference(**TWO_GROUPS)
    assert_near(steps(two_groups(ours)), steps(two_groups(theirs)), dtype)


def test_wrong_window_pages_are_refused():
    run = two_groups(triton(heads=3, **TWO_GROUPS))
    with pytest.raises(EngineError, match="outside its chunk's window pages"):
        run(Chunk([0], 0, [0]))
    with pytest.raises(EngineError, match="page outside 0 to 3"):
        run(Chunk([0], 0, [0], window_pages=[4]))
    with pytest.raises(EngineError, match="page outside 0 to 3"):
        run(window_copies=[(0, 4)])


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


def test_a_part_skips_the_absent_page_and_gives_its_log_sums():
    cache, attention, inputs = CacheShape(1, 1, 16), Attention(0, 2, 0.25), random(40, 64)

    def run(kernels):
        frequencies, sinks = kernels.vector(torch.ones(8)), kernels.vector(torch.zeros(2))

        def compute(rows):
            queries = kernels.rotate_and_store(rows, kernels.rope_cos_sin(frequencies, 1), attention)
            return kernels.concatenate(*kernels.attend_part(queries, attention, sinks))

        return Bench(kernels, inputs, compute)(Chunk(list(range(40)), 0, [ABSENT_PAGE, 3, ABSENT_PAGE]))

    assert_near(run(triton(cache, 2)), run(reference(cache)), torch.float32)
