"""Put the Triton kernels and the reference through the same steps. A GPU gets more cases."""

import os

import torch

from forkwright.kernels.interface import NO_LAYERS, KvGroups
from forkwright.kernels.reference.backend import ReferenceKernels
from forkwright.kernels.triton.backend import TritonKernels, TritonOptions
from forkwright.kernels.triton.runner import TritonRunner
from forkwright.protocol.step import Pools, StepPlan
from tests.kernels.support import ANY_CACHE

ON_GPU = torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1"
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
TOLERANCES = {torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 8e-2}

PAGES = Pools(64, 64, 0)


def one_of(dtype):
    """The interpreter is slow, so for most cases it tries one type."""
    return DTYPES if ON_GPU else [dtype]


def triton(cache=ANY_CACHE, heads=1, dtype=torch.float32, step_tokens=256, window=NO_LAYERS, **options):
    return TritonKernels(KvGroups(cache, window), heads, TritonOptions(DEVICE, dtype, step_tokens, **options))


def reference(cache=ANY_CACHE, window=NO_LAYERS):
    return ReferenceKernels(KvGroups(cache, window), torch.device("cpu"))


def assert_near(ours, theirs, dtype):
    torch.testing.assert_close(ours, theirs, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])


class Bench:
    """Token `t` of a plan stands for row `t` of `inputs`, and `compute` gets the rows of each step."""

    def __init__(self, kernels, inputs, compute, pages=PAGES):
        table = kernels.vocabulary_matrix(inputs)
        self.runner = kernels.runner(lambda: compute(kernels.embed(table)), lambda rows: rows, pages)
        for pool in kernels.page_memory():
            pool.fill_(0xFF)  # As any float, this is not a number.

    def __call__(self, *chunks, copies=(), window_copies=()):
        rows = sum(len(chunk.tokens) for chunk in chunks)
        self.runner.forward(StepPlan(list(chunks), [], list(copies), window_copies))
        # A graph's replay runs no Python, so only the runner has its output.
        output = self.runner._hidden_states if isinstance(self.runner, TritonRunner) else self.runner._logits
        return output[:rows].to("cpu", torch.float32, copy=True)
