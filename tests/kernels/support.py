"""Run a few kernels on chosen inputs, through the same interface that the decoder uses."""

import torch

from forkwright.kernels.cpu.backend import CpuKernels, CpuOptions
from forkwright.kernels.interface import NO_LAYERS, CacheShape, KvGroups
from forkwright.kernels.quantization import QuantizedWeight, mxfp4, nvfp4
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


def k_quant(bits, outputs, inputs, seed=0):
    """Random weights as a Q4_K, Q5_K or Q6_K tensor gives them. Their scales are exact in float16."""
    generator, groups = torch.manual_seed(seed), inputs // (16 if bits == 6 else 32)
    integers = torch.randint(1 << bits, (outputs, inputs), dtype=torch.int8, generator=generator)
    super_scales = (random(outputs, inputs // 256, 2, seed=seed).round() - 7 - bits).exp2().half()
    limits = (-128, 128) if bits == 6 else (0, 64)
    multiples = torch.randint(*limits, (outputs, groups, 2), generator=generator)
    scales, offsets = (super_scales.repeat_interleave(groups * 256 // inputs, 1) * multiples).unbind(2)
    if bits == 6:
        return QuantizedWeight(integers - 32, scales, None, bits, super_scales=super_scales)
    return QuantizedWeight(integers, scales, offsets, bits, super_scales=super_scales)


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
        pool[:] = 0xFF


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
