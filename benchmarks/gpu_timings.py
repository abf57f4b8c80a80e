"""The timings of `gpu_check`: attention beside SDPA, and the engine beside transformers."""

import asyncio
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.gpu_model import RandomWeights, Setup, loaded
from forkwright.kernels.triton.graphs import Graphs
from forkwright.protocol.step import (
    PAGE_TOKENS,
    Chunk,
    LogitsRequest,
    Pools,
    Runner,
    SamplerOutput,
    StepPlan,
    TokenSamplingParams,
)
from forkwright.radix import pages_for
from forkwright.runtime.engine.engine import Engine
from forkwright.runtime.engine.sequence import Sequence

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


def time_engine(setup: Setup, peak: float) -> None:
    seeded, size = torch.Generator().manual_seed(0), setup.architecture.vocabulary_size
    batches = [torch.randint(size, (count, setup.prompt), generator=seeded) for count in (1, setup.batch)]
    weights, pages = RandomWeights(setup), setup.batch * pages_for(setup.prompt + setup.new_tokens) + 1
    with loaded(setup, weights, "graphs", pages) as runner:
        # The first run of each size is for cuBLAS to choose its kernels.
        ours = [[asyncio.run(_generate(setup, runner, batch)) for _ in range(2)][1] for batch in batches]
    theirs = _transformers_seconds(setup, batches)
    token_bytes = setup.triton(setup.architecture.kv_groups.full).page_bytes.full / PAGE_TOKENS
    print(f"\nPrompts of {setup.prompt} tokens, and {setup.new_tokens} greedy tokens after each")
    print("sequences  tokens a second  transformers  ms a decode step  share of bandwidth (target 80%)")
    for batch, (seconds, step), baseline in zip(batches, ours, theirs, strict=True):
        tokens = len(batch) * setup.new_tokens
        streamed = weights.streamed_bytes + len(batch) * (setup.prompt + setup.new_tokens / 2) * token_bytes
        rates = f"{tokens / seconds:15.0f}  {tokens / baseline:12.0f}"
        print(f"{len(batch):9}  {rates}  {step * 1e3:16.2f}  {streamed / step / peak:18.0%}")


class _Greedy:
    """A minimal greedy decoding job, since a model of random weights has no tokenizer."""

    def __init__(self, prompt: list[int], new_tokens: int) -> None:
        self.sequence = Sequence(prompt, len(prompt) - 1)
        self.arrivals: list[float] = []
        self._new_tokens = new_tokens

    @property
    def finished(self) -> bool:
        return len(self.arrivals) == self._new_tokens

    def wanted(self, start: int, stop: int) -> list[int]:
        return list(range(max(start, self.sequence.wanted_from), stop))

    def logits_request(self, position: int) -> LogitsRequest:
        return LogitsRequest(TokenSamplingParams(key=0, temperature=0))

    def commit(self, outputs: dict[int, SamplerOutput]) -> None:
        for output in outputs.values():
            self.sequence.tokens.append(output.token)
            self.sequence.wanted_from += 1
            self.arrivals.append(time.perf_counter())


async def _generate(setup: Setup, runner: Runner, batch: Tensor) -> tuple[float, float]:
    """Returns the total seconds, and the median seconds of a decode step including the scheduler."""
    engine = Engine(runner, setup.step_tokens)
    jobs = [_Greedy(prompt, setup.new_tokens) for prompt in batch.tolist()]
    serving, start = asyncio.create_task(engine.serve()), time.perf_counter()
    await engine.complete(*jobs)
    serving.cancel()
    steps = [later - earlier for earlier, later in pairwise(jobs[-1].arrivals)]
    return time.perf_counter() - start, statistics.median(steps)


def _transformers_seconds(setup: Setup, batches: list[Tensor]) -> list[float]:
    with setup.device:
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**setup.config), dtype=setup.dtype
        ).eval()
    lengths = {"min_new_tokens": setup.new_tokens, "max_new_tokens": setup.new_tokens}

    def seconds(prompts: Tensor) -> float:
        start = time.perf_counter()
        model.generate(
            prompts, attention_mask=torch.ones_like(prompts), do_sample=False, pad_token_id=0, **lengths
        )
        torch.cuda.synchronize()
        return time.perf_counter() - start

    return [min(seconds(batch.to(setup.device)) for _ in range(2)) for batch in batches]
