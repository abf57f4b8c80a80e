"""Compile a step's kernel launches for real GPUs, without one, and check their shared memory and spills.

By default that is one variant of each kernel. `FORKWRIGHT_EVERY_VARIANT=1` adds more, and takes minutes.
"""

import os
import re
import subprocess
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.runtime import jit

from forkwright.kernels.interface import Activation, Attention, CacheShape, KvGroups, QueryScaling, Scan
from forkwright.kernels.layer_weights import FeedForward, Routing, ScanWeights
from forkwright.kernels.projection import Projection
from forkwright.kernels.triton.backend import TritonKernels, TritonOptions
from forkwright.kernels.triton.matrices import QuantizedMatrix
from forkwright.kernels.triton.sampling import sample_tokens
from forkwright.protocol.step import CacheKind, Chunk, Pools, StateSave, StepPlan, TokenSamplingParams
from tests.kernels.support import fp4

# Each target, with a block's shared memory. sm_80's figure is that of sm_86 and sm_89, which run its code.
TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), 99 * 1024),
    "sm_90": (GPUTarget("cuda", 90, 32), 227 * 1024),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64 * 1024),
}

CI_TARGET = "sm_80"

KERNELS = {"_norm", "_gate", "_rotate_and_store", "_attend", "_merge", "_copy_pages", "_multiply"}
KERNELS |= {
    "_norm_heads",
    "_apply_masks",
    "_gumbel_max",
    "_convolve",
    "_scan",
    "_multiply_grouped",
    "_truncate",
}

# A low and a tall tile; and an expert's two products, with the activation between them.
TWO_SHAPES = {"_attend", "_multiply_grouped", "_gate"}

# Qwen3.5's and Nemotron-H's.
DELTA_NET, MAMBA = Scan(16, 32, 128, 128, True), Scan(8, 128, 128, 80, False, (0.001, 100))

FEW, MANY = (1, 2, 4), (17, 32, 200)

# Each is a dtype, a head size, a KV dtype, a weight quantization, and step sizes that share their kernels.
VARIANTS = [(torch.bfloat16, 512, "fp8", "int4", MANY)]
if os.environ.get("FORKWRIGHT_EVERY_VARIANT"):
    VARIANTS += [
        (torch.bfloat16, size, None, None, rows) for size in (64, 128, 256, 512) for rows in (FEW, MANY)
    ]
    VARIANTS += [
        (torch.bfloat16, 128, "int8", "int4", FEW),
        (torch.float16, 80, "fp8", "int8", FEW),
        (torch.float16, 128, "int8", "int8", MANY),
        (torch.bfloat16, 256, "fp8", "int4", MANY),
        (torch.float32, 256, None, None, MANY),
        (torch.float32, 512, None, None, MANY),
    ]


@pytest.fixture
def compiled(target, monkeypatch):
    """Each kernel's binaries, by name. Launches are patched to compile for the target and run nothing."""
    binaries, launch = defaultdict(set), jit.JITFunction.run
    driver = SimpleNamespace(
        get_current_device=lambda: target,
        get_current_stream=lambda device: None,
        get_current_target=lambda: TARGETS[target][0],
    )

    def compile_only(kernel, *arguments, warmup, **options):
        binaries[kernel.__name__].add(launch(kernel, *arguments, warmup=True, **options))

    monkeypatch.setattr(torch.version, "hip", "7.0" if target == "gfx942" else None)
    monkeypatch.setattr(jit, "driver", SimpleNamespace(active=driver))
    monkeypatch.setattr(jit.JITFunction, "run", compile_only)
    return binaries


def recurrent_block(kernels, shape, dtype):
    width = 2 * shape.key_heads * shape.key_size + shape.value_heads * shape.value_size
    convolve = kernels.convolution(torch.ones(width, 4), torch.ones(width), Activation.SILU)
    scan = kernels.scan(shape, ScanWeights(*torch.ones(3, shape.value_heads)))
    gates = torch.ones(256, 2 * shape.value_heads, dtype=dtype)
    return lambda count: scan(convolve(torch.ones(count, width, dtype=dtype)), gates[:count])


def run_steps(dtype, size, kv_cache_dtype, quantize, sizes):
    options = TritonOptions(torch.device("cpu"), dtype, 256, quantize, kv_cache_dtype)
    kernels = TritonKernels(KvGroups(CacheShape(2, 2, size), CacheShape(2, 2, size)), 8, options)
    table, weight = kernels.vocabulary_matrix(torch.ones(4, 256)), kernels.vector(torch.ones(256))
    half = Projection(torch.ones(12 * size, 256))
    matrix, frequencies = kernels.gated_matrix(half, half), kernels.vector(torch.ones(size // 2))
    head_weights, sinks = [kernels.vector(torch.ones(size))] * 3, kernels.vector(torch.ones(8))
    extras = {
        "window": 4096,
        "soft_cap": 50.0,
        "kind": CacheKind.WINDOW,
        "query_scaling": QueryScaling(0.1, 8),
    }
    extras, sinks = (extras, sinks) if size >= 256 else ({}, None)
    experts = [FeedForward(*[Projection(torch.ones(256, 256))] * 3)] * 64
    mix = kernels.mixture(experts, Routing(1, normalizes=True), Activation.GELU_TANH)
    recur = recurrent_block(kernels, DELTA_NET if size >= 256 else MAMBA, dtype)

    def forward():
        projected = kernels.gated(
            kernels.norm(kernels.embed(table), weight, 1e-5), matrix, Activation.GELU_TANH
        )
        recur(len(projected))
        mix(torch.ones(len(projected), 256, dtype=dtype), torch.ones(len(projected), 64))
        for attention in (Attention(layer, 8, 0.1, **extras) for layer in range(2)):
            projected = kernels.norm_heads(projected, head_weights, 1e-5, attention)
            queries = kernels.rotate_and_store(projected, kernels.rope_cos_sin(frequencies, 1), attention)
            attended = kernels.attend(queries, attention, sinks)
        return attended

    runner, pages = kernels.runner(forward, lambda rows: rows, Pools(32, 32, 2)), list(range(16))
    for count, rows in enumerate(sizes, 1):
        chunk = Chunk([1] * rows, count, pages, window_pages=pages, saves=[StateSave(count + 1, 1)])
        runner.forward(StepPlan([chunk], [], [(0, 20)] * count))
        sample_tokens(torch.ones(count, 3008, dtype=dtype), [TokenSamplingParams(0, top_k=count - 1)] * count)


def spilled_bytes(binary, tmp_path):
    """Bytes of registers that each thread spills to memory."""
    if "amdgcn" in binary.asm:
        return int(re.search(r"private_segment_fixed_size: (\d+)", binary.asm["amdgcn"])[1])
    (tmp_path / "cubin").write_bytes(binary.asm["cubin"])
    usage = subprocess.check_output(
        [knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "cubin"], text=True
    )
    return int(re.search(r"STACK:(\d+)", usage)[1])


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 32])
@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize("target", TARGETS)
def test_fp4_matmuls_fit_the_gpu(target, kind, rows, compiled, tmp_path):
    QuantizedMatrix.pack(fp4(kind, 256, 256), None).multiply(torch.ones(rows, 256, dtype=torch.bfloat16))
    (binary,) = compiled["_multiply"]
    assert binary.metadata.shared <= TARGETS[target][1]
    assert spilled_bytes(binary, tmp_path) <= 64


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
@pytest.mark.parametrize(
    "target", [pytest.param(name, marks=() if name == CI_TARGET else pytest.mark.slow) for name in TARGETS]
)
def test_each_kernel_compiles_once_for_similar_steps_and_fits_the_gpu(target, variant, compiled, tmp_path):
    run_steps(*variant)
    dtype, _, _, quantize, _ = variant
    assert set(compiled) == (KERNELS if quantize else KERNELS - {"_multiply"})
    for name, binaries in compiled.items():
        assert len(binaries) <= (2 if name in TWO_SHAPES else 1), name
        for binary in binaries:
            assert binary.metadata.shared <= TARGETS[target][1], name
            # Float32 matmuls use no tensor cores. They exist to check results, so they may spill.
            assert dtype == torch.float32 or spilled_bytes(binary, tmp_path) <= 64, name
