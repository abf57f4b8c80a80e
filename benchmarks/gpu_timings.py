"""`gpu_check`'s timings of kernels: the memory's bandwidth, and attention beside SDPA."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.gpu_model import Setup
from forkwright.kernels.triton.graphs import Graphs
from forkwright.protocol.step import (
    Chunk,
    Pools,
    StepPlan,
)
from forkwright.radix import pages_for

_MOST_LAYERS = 8
"""Attention cycles through this many layers, so that it does not find their keys in the GPU's cache."""


def device_seconds(setup: Setup, work: Callable[[], Tensor]) -> float:
    """The seconds that `work` takes when replayed from a CUDA graph, which excludes Python's overhead."""
    run = partial(Graphs().run, 0, work)
    run()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(setup.repeats):
        run()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / setup.repeats


def bandwidth(setup: Setup) -> float:
    """Bytes a second: the better of reading and of copying."""
    source, target = torch.ones(2, setup.stream_bytes // 4, device=setup.device)
    reading, copying = (device_seconds(setup, work) for work in (source.sum, lambda: target.copy_(source)))
    return setup.stream_bytes / min(reading, copying / 2)


def time_attention(setup: Setup) -> None:
    print(f"\nAttention over {setup.context} positions, in microseconds for each layer")
    print(f"{'':32}{'Triton':>10}{'SDPA':>10}")
    cases = {
        "prefill": (1, setup.context, False),
        "decode, 1 sequence": (1, 1, False),
        f"decode, {setup.batch} sequences": (setup.batch, 1, False),
        f"decode, {setup.batch} forks of one": (setup.batch, 1, True),
    }
    for name, (count, rows, is_shared) in cases.items():
        ours, theirs = _paged_attention(setup, count, rows, is_shared), _dense_attention(setup, count, rows)
        print(f"{name:32}{ours * 1e6:10.1f}{theirs * 1e6:10.1f}")


def _paged_attention(setup: Setup, count: int, rows: int, is_shared: bool) -> float:
    layers, pages = setup.architecture.attention[:_MOST_LAYERS], pages_for(setup.context)
    cache = replace(setup.architecture.kv_groups.full, layers=len(layers))
    kernels = setup.triton(cache)
    table = kernels.vocabulary_matrix(setup.random(1, layers[0].heads * cache.head_size))
    runner = kernels.runner(lambda: kernels.embed(table), lambda rows: rows, Pools(count * pages, 0, 0))
    kernels.page_memory().full.view(setup.dtype).normal_()
    tables = [list(range(first, first + pages)) for first in range(0, count * pages, pages)]
    if is_shared:
        tables = [tables[0][:-1] + own[-1:] for own in tables]
    runner.forward(StepPlan([Chunk([0] * rows, setup.context - rows, own) for own in tables], [], []))
    queries = kernels.embed(table)
    return device_seconds(setup, lambda: [kernels.attend(queries, one) for one in layers][-1]) / len(layers)


def _dense_attention(setup: Setup, count: int, rows: int) -> float:
    layers, cache = setup.architecture.attention[:_MOST_LAYERS], setup.architecture.kv_groups.full
    queries = setup.random(count, layers[0].heads, rows, cache.head_size)
    entries = setup.random(len(layers), 2, count, cache.kv_heads, setup.context, cache.head_size)
    attend = partial(functional.scaled_dot_product_attention, queries, is_causal=rows > 1, enable_gqa=True)
    return device_seconds(setup, lambda: [attend(keys, values) for keys, values in entries][-1]) / len(layers)
