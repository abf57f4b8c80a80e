"""Run a few kernels on chosen inputs, through the same interface that the decoder uses."""

import torch

from forkwright.kernels.cpu.backend import CpuKernels, CpuOptions
from forkwright.kernels.interface import NO_LAYERS, CacheShape, KvGroups
from forkwright.kernels.quantization import mxfp4, nvfp4
from forkwright.kernels.reference.backend import ReferenceKernels
from forkwright.protocol.step import Chunk, Pools, StepPlan

ANY_CACHE = CacheShape(layers=1, kv_heads=1, head_size=2)


def fp4(kind, outputs, inputs, seed=0):
    """Random FP4 weights of about 0.1. NVFP4's scales are signed, and reach into FP8's subnormals."""
    codes = torch.randint(16, (outputs, inputs), dtype=torch.uint8, generator=torch.manual_seed(seed))
    if kind == "mxfp4":
        return mxfp4(codes, (random(outputs, inputs // 32, seed=seed).round() - 5).exp2())
    scales = (random(outputs, inputs // 16, seed=seed) ** 3).to(torch.float8_e4m3fn)
    return nvfp4(codes, scales, 0.01 * (1 + seed))


def cpu(cache=ANY_CACHE, threads=2, window=NO_LAYERS, **options):
    return CpuKernels(KvGroups(cache, window), CpuOptions(step_tokens=256, threads=threads, **options))


def reference(cache=ANY_CACHE, window=NO_LAYERS):
    return ReferenceKernels(KvGroups(cache, window), torch.device("cpu"))


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def one_chunk(tokens):
    return StepPlan([Chunk(list(tokens), 0, list(range(16)))], [], [])


def poison(kernels):
    """Fill every pool with bytes that are not a number as floats."""
    for pool in kernels.page_memory():
        pool.fill_(0xFF)


class Bench:
    """Token `t` of a plan stands for row `t` of `inputs`, and `compute` gets the rows of each step."""

    def __init__(self, kernels, inputs, compute, pages=16):
        table = (cpu() if isinstance(kernels, CpuKernels) else kernels).vocabulary_matrix(inputs)

        def forward():
            self._output = compute(kernels.embed(table))
            return self._output

        self.runner = kernels.runner(forward, lambda rows: rows, Pools(pages, pages, pages))

    def __call__(self, plan):
        """The chunks must be in the order of their page tables, in which the CPU kernels keep their rows."""
        self.runner.forward(plan)
        if isinstance(self._output, torch.Tensor):
            return self._output
        grid, rows = self._output.grid, sum(len(chunk.tokens) for chunk in plan.chunks)
        return torch.tensor(grid.start.owner.reshape(-1, grid.stride)[:rows, : self._output.width])
