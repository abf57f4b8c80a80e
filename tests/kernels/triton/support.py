"""Put the Triton kernels and the reference through the same steps. A GPU gets more cases."""

import os

import torch

from forkwright.kernels.interface import KvGroups
from forkwright.kernels.reference.backend import ReferenceKernels
from forkwright.kernels.triton.backend import TritonKernels, TritonOptions
from forkwright.protocol.step import Pools, StepPlan
from tests.kernels.support import ANY_CACHE

ON_GPU = torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1"
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
TOLERANCES = {torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 8e-2}


def one_of(dtype):
    """The interpreter is slow, so for most cases it tries one type."""
    return DTYPES if ON_GPU else [dtype]


def triton(cache=ANY_CACHE, heads=1, dtype=torch.float32, step_tokens=256, **options):
    return TritonKernels(KvGroups(cache), heads, TritonOptions(DEVICE, dtype, step_tokens, **options))


def reference(cache=ANY_CACHE):
    return ReferenceKernels(KvGroups(cache), torch.device("cpu"))


def assert_near(ours, theirs, dtype):
    torch.testing.assert_close(ours, theirs, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])


class Bench:
    """Token `t` of a plan stands for row `t` of `inputs`, and `compute` gets the rows of each step."""

    def __init__(self, kernels, inputs, compute, pages=64):
        table = kernels.vocabulary_matrix(inputs)

        def forward():
            self._output = compute(kernels.embed(table))
            return self._output

        self.runner = kernels.runner(forward, lambda rows: rows, Pools(pages, 0, 0))
        kernels.page_memory().full.fill_(0xFF)  # As any float, this is not a number.

    def __call__(self, *chunks, copies=()):
        self.runner.forward(StepPlan(list(chunks), [], list(copies)))
        return self._output[: sum(len(chunk.tokens) for chunk in chunks)].float().cpu()
