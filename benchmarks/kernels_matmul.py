"""The CPU's matrix products against its limits: a bare loop of int8 products, and a plain read of memory."""

import argparse
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numba import types

from forkwright.kernels.cpu import emit, host, products
from forkwright.kernels.cpu.backend import CpuKernels, CpuOptions
from forkwright.kernels.cpu.compiler import FLOATS, BoundKernel, primitive
from forkwright.kernels.cpu.emit import I32, INTEGER_VECTOR, LANES
from forkwright.kernels.cpu.memory import Pointer, reserve
from forkwright.kernels.cpu.tiles import Step, Tile
from forkwright.kernels.cpu.vectors import load, prefetch, splat, store
from forkwright.kernels.interface import NO_LAYERS, KvGroups
from forkwright.kernels.projection import Projection
from forkwright.kernels.quantization import QuantizedWeight, mxfp4, quantize
from forkwright.protocol.step import Chunk, Pools, StepPlan
from forkwright.runtime.models.resources import available_cores

HIDDEN, INNER = 2048, 8192
"""The shape of SmolLM2-1.7B's feed-forward."""

LOOP_STEPS = 8


class Memory(NamedTuple):
    start: Pointer


@primitive(types.void, FLOATS, types.int64)
def multiply_registers(builder, memory, count):
    """As many independent sums as a matmul tile has, with every operand in a register."""
    tile = Tile(builder, host.ACCUMULATORS // 2, [0, 1])
    tile.fill(tile.column((memory, 1), I32))
    words = tile.column((memory, 0), I32, 64)(0)
    vectors = [emit.read(builder, emit.offset(builder, memory, at * LANES), INTEGER_VECTOR) for at in (8, 9)]
    with emit.loop(builder, count):
        steps = LOOP_STEPS * [Step(lambda _: words, vectors)]
        products.int8_products(15, 127).accumulate(tile, steps)
    tile.store((memory, 2 * LANES))


def bare_products(job, first, last, _scratch):
    multiply_registers(job[0].start, last - first)


def read_memory(job, first, last, scratch):
    sums = splat(0.0)
    for index in range(first, last, LANES):
        prefetch(job[0].start + (index + 1024))
        sums += load(job[0].start + index)
    store(scratch, sums)


def best_seconds(run: Callable[[], object], rounds: int) -> float:
    seconds = []
    for _ in range(rounds):
        start = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def on_threads(kernel, floats: int, count: int, threads: int, rounds: int) -> float:
    """Each thread runs `count` work items on memory of its own."""
    memories = [reserve(4 * floats).view(np.float32) for _ in range(threads)]
    calls = [BoundKernel(kernel, Memory(Pointer(memory))) for memory in memories]
    for memory in memories:
        memory[:] = np.random.default_rng(0).random(floats, np.float32)
    with ThreadPoolExecutor(threads) as pool:
        spare = Pointer(np.zeros(LANES, np.float32))
        return best_seconds(lambda: list(pool.map(lambda call: call(0, count, spare), calls)), rounds)


def k_quant(bits: int, outputs: int, inputs: int) -> QuantizedWeight:
    integers = torch.randint(1 << bits, (outputs, inputs), dtype=torch.int8) - 32 * (bits == 6)
    scales = torch.full((outputs, inputs // (16 if bits == 6 else 32)), 2**-10).half()
    super_scales = torch.full((outputs, inputs // 256, 2), 2**-12).half()
    offsets = None if bits == 6 else -scales * 7
    return QuantizedWeight(integers, scales, offsets, bits, super_scales=super_scales)


def floats(outputs: int, inputs: int) -> torch.Tensor:
    return (torch.randn(outputs, inputs) / 50).bfloat16()


FORMATS = {
    "16-bit": (floats, None),
    "quantize=int8": (floats, "int8"),
    "quantize=int4": (floats, "int4"),
    "Q8_0": (lambda *shape: quantize(floats(*shape), "int8"), None),
    "Q4_K": (lambda *shape: k_quant(4, *shape), None),
    "Q6_K": (lambda *shape: k_quant(6, *shape), None),
    "MXFP4": (lambda o, i: mxfp4(torch.randint(16, (o, i)).byte(), torch.ones(o, i // 32) / 256), None),
}


def feed_forwards(name: str, options: CpuOptions, layers: int) -> tuple[Callable[[int], None], int]:
    """A step through `layers` feed-forwards, with the rounding of their inputs, and their bytes."""
    make, quantize_option = FORMATS[name]
    kernels = CpuKernels(KvGroups(NO_LAYERS), replace(options, quantize=quantize_option))
    up, down = Projection(make(INNER, HIDDEN)), Projection(make(HIDDEN, INNER))
    matrices = [(kernels.gated_matrix(up, up), kernels.matrix(down)) for _ in range(layers)]
    table = kernels.vocabulary_matrix(floats(32, HIDDEN))

    def body():
        rows = kernels.embed(table)
        return [
            kernels.linear(kernels.gated(rows, both, 1), second).width for both, second in matrices
        ] and rows

    runner = kernels.runner(body, lambda rows: rows, Pools(16, 0, 0))
    size = sum(each.panels.weights.owner.nbytes for pair in matrices for each in pair)
    return lambda rows: runner.forward(StepPlan([Chunk([1] * rows, 0, list(range(16)))], [], [])), size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=list(FORMATS))
    parser.add_argument("--threads", type=int, default=available_cores())
    parser.add_argument("--activations", choices=["int8", "int16"])
    parser.add_argument("--layers", type=int, default=8, help="enough that no cache holds the weights")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    threads, rounds, layers = arguments.threads, arguments.rounds, arguments.layers
    options = CpuOptions(256, threads, activations=arguments.activations)
    print("format         bits  1 row GB/s        8 rows GOP/s  32 rows GOP/s  256 rows GOP/s")
    for name in arguments.formats:
        step, size = feed_forwards(name, options, layers)
        weights, loops = 3 * HIDDEN * INNER * layers, 10**6
        operations = 2 * 4 * LANES * host.ACCUMULATORS * LOOP_STEPS * loops * threads
        peak = operations / on_threads(bare_products, 1024, loops, threads, rounds)
        bandwidth = size / on_threads(
            read_memory, size // threads // 4, size // threads // 4, threads, rounds
        )
        seconds = {rows: best_seconds(lambda r=rows, s=step: s(r), rounds) for rows in (1, 8, 32, 256)}
        reads = size / seconds.pop(1)
        rates = [2 * weights * rows / each for rows, each in seconds.items()]
        cells = [f"{rate / 1e9:7.0f} {rate / peak:5.0%}" for rate in rates]
        print(
            f"{name:13} {8 * size / weights:5.2f} {reads / 1e9:7.1f} {reads / bandwidth:5.0%}  ",
            *cells,
            sep="  ",
            end="",
        )
        print(f"   (limits: {bandwidth / 1e9:.1f} GB/s, {peak / 1e9:.0f} GOP/s)", flush=True)


if __name__ == "__main__":
    main()
