"""Loads a tuned model into the CPU kernels. From the start cache, that needs no torch."""

import logging
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from forkwright.hub.disk_cache import DiskCache, file_identity
from forkwright.hub.mapped import load_mapped, store_mapped
from forkwright.kernels.cpu import host
from forkwright.kernels.cpu.backend import CpuKernels, CpuOptions
from forkwright.kernels.cpu.matmul import Matrix
from forkwright.kernels.cpu.tracing import Operation, Tracer, replay
from forkwright.kernels.host_tier import HostTier
from forkwright.kernels.interface import KvGroups
from forkwright.protocol.step import PagedRunner
from forkwright.runtime.models.adaptable import Adaptable, AdaptableMatrices, MatrixSources
from forkwright.runtime.models.checkpoint import Checkpoint
from forkwright.runtime.models.devices import check_back_end_options, step_tokens
from forkwright.runtime.models.pool_sizes import CPU_POOL_FRACTION, PoolSizer
from forkwright.runtime.models.resources import available_cores, available_memory
from forkwright.runtime.options import RunnerOptions

logger = logging.getLogger("forkwright")

VERSION = 1

_NOTICEABLE_BYTES = 100e6
"""Smaller models are packed too quickly to be worth a message."""


class PackedModel(NamedTuple):
    kv_groups: KvGroups
    window: int
    state_bytes: int
    operations: list[Operation]
    adaptable: list[tuple[Matrix, MatrixSources]]


def load_packed(
    checkpoint: Checkpoint, options: RunnerOptions, adapt: Callable[[Adaptable], None], memory_share: float
) -> PagedRunner:
    check_back_end_options(options)
    model, mapped_bytes = _packed_model(checkpoint, options.quantize)
    kernels = cpu_kernels(model.kv_groups, options)
    kernels.state_pool.page_bytes = model.state_bytes
    adapt(AdaptableMatrices(kernels, model.adaptable))
    # The system counts mapped files as available, but the weights must stay in memory.
    free = max(available_memory() - mapped_bytes, 0)
    sizer = PoolSizer(kernels.page_bytes, model.window, step_tokens(options))
    layout = sizer.layout(options, free, CPU_POOL_FRACTION * memory_share)
    runner = kernels.runner(partial(replay, model.operations, kernels), lambda logits: logits, layout.pages)
    return HostTier(runner, kernels.page_memory(), layout, exported=kernels.exported)


def cpu_kernels(groups: KvGroups, options: RunnerOptions) -> CpuKernels:
    precision = options.quantize, options.kv_cache_dtype, options.activations
    return CpuKernels(
        groups, CpuOptions(step_tokens(options), options.threads or available_cores(), *precision)
    )


def _packed_model(checkpoint: Checkpoint, quantize: str | None) -> tuple[PackedModel, int]:
    """The model, and how many of its bytes are mapped from the start cache."""
    cache, files = DiskCache.from_environment(), checkpoint.weight_files()
    key = [VERSION, checkpoint.cache_key(), list(map(file_identity, files)), quantize, host.HAS_PAIR_PRODUCTS]
    name = cache.name("weights", key)
    if stored := load_mapped(cache, name):
        return stored
    is_noticeable = sum(file.stat().st_size for file in files) > _NOTICEABLE_BYTES
    if is_noticeable:
        print(f"Packing the weights of {checkpoint.name} for this processor.", file=sys.stderr, flush=True)
    model = _pack(checkpoint, quantize)
    try:
        if checkpoint.is_unchanged:
            store_mapped(cache, name, model)
    except OSError as error:
        if cache.limit and is_noticeable:
            logger.warning("The packed weights cannot be kept in %s: %s", cache.folder, error.strerror)
    return model, 0


def _pack(checkpoint: Checkpoint, quantize: str | None) -> PackedModel:
    from forkwright.runtime.models.decoder import Decoder
    from forkwright.runtime.models.weights import read_weights

    architecture, tracer = checkpoint.architecture, Tracer(quantize)
    with read_weights(checkpoint.weight_files(), checkpoint.index) as weights:
        decoder = Decoder(architecture, weights, tracer.as_kernels())
    decoder.head(decoder.hidden_states())
    shapes = architecture.kv_groups, architecture.window, tracer.state_pool.page_bytes
    return PackedModel(*shapes, tracer.operations, decoder.adaptable)
