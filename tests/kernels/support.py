"""Run a few kernels on chosen inputs, through the same interface that the decoder uses."""

import torch

from forkwright.kernels.cpu.backend import CpuKernels, CpuOptions
from forkwright.kernels.interface import CacheShape, KvGroups
from forkwright.kernels.reference.backend import ReferenceKernels
from forkwright.protocol.step import Chunk, Pools, StepPlan

ANY_CACHE = CacheShape(layers=1, kv_heads=1, head_size=2)


def cpu(cache=ANY_CACHE, threads=2, **options):
    return CpuKernels(KvGroups(cache), CpuOptions(step_tokens=256, threads=threads, **options))


def reference(cache=ANY_CACHE):
    return ReferenceKernels(KvGroups(cache), torch.device("cpu"))


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def one_chunk(tokens):
    return StepPlan([Chunk(list(tokens), 0, list(range(16)))], [], [])


class Bench:
    """Token `t` of a plan stands for row `t` of `inputs`, and `compute` gets the rows of each step."""

    def __init__(self, kernels, inputs, compute, pages=16):
        table = (cpu() if isinstance(kernels, CpuKernels) else kernels).vocabulary_matrix(inputs)

        def forward():
            self._output = compute(kernels.embed(table))
            return self._output

        self.runner = kernels.runner(forward, lambda rows: rows, Pools(pages, 0, 0))

    def __call__(self, plan):
        self.runner.forward(plan)
        if isinstance(self._output, torch.Tensor):
            return self._output
        grid, rows = self._output.grid, sum(len(chunk.tokens) for chunk in plan.chunks)
        return torch.tensor(grid.start.owner.reshape(-1, grid.stride)[:rows, : self._output.width])
