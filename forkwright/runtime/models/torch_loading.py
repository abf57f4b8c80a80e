"""Loads a checkpoint through torch, with no start cache: for a GPU, the general path, or one rank's shard."""

import logging
from collections.abc import Callable
from typing import Any, Protocol

import torch

from forkwright.hub.files import is_gguf
from forkwright.kernels.host_tier import HostTier
from forkwright.kernels.interface import Kernels
from forkwright.kernels.reference.backend import ReferenceKernels
from forkwright.protocol.errors import ModelError
from forkwright.protocol.step import DEVICE_OVERLAP, CacheLayout, Overlap, PagedRunner, Pools
from forkwright.runtime.models.adaptable import Adaptable
from forkwright.runtime.models.architecture import Architecture
from forkwright.runtime.models.checkpoint import Checkpoint
from forkwright.runtime.models.decoder import Decoder
from forkwright.runtime.models.devices import (
    check_back_end_options,
    check_options,
    choose_back_end,
    choose_device,
    step_tokens,
)
from forkwright.runtime.models.general.model import GeneralModel
from forkwright.runtime.models.packed import cpu_kernels
from forkwright.runtime.models.pool_sizes import CPU_POOL_FRACTION, GPU_POOL_FRACTION, PoolSizer
from forkwright.runtime.models.resources import available_memory
from forkwright.runtime.models.weights import (
    Weights,
    has_float16,
    index_safetensors,
    one_torch_thread,
    read_weights,
)
from forkwright.runtime.options import RunnerOptions

logger = logging.getLogger("forkwright")

_GENERAL_RESTRICTIONS = {"quantize": (), "kv_cache_dtype": (), "activations": (), "kernels": ("reference",)}


class ModelShard(Protocol):
    """A rank's hooks into loading: to build a sharded decoder, and to agree on the pool's size."""

    def decoder(self, weights: Weights, kernels: Kernels[Any, Any, Any]) -> Decoder[Any, Any, Any]: ...

    def agree(self, own: CacheLayout) -> CacheLayout: ...


class PageSizes(Protocol):
    @property
    def page_bytes(self) -> Pools[int]: ...


def load_with_torch(
    checkpoint: Checkpoint,
    options: RunnerOptions,
    adapt: Callable[[Adaptable], None] = lambda matrices: None,
    memory_share: float = 1.0,
    shard: ModelShard | None = None,
) -> PagedRunner:
    device = choose_device(options)
    try:
        if isinstance(checkpoint.model, GeneralModel):
            return _load_general(checkpoint, checkpoint.model, device, options, memory_share)
        return _load_tuned(checkpoint, device, options, shard, adapt, memory_share)
    except torch.OutOfMemoryError as error:
        raise ModelError(
            f"{checkpoint.name!r} does not fit on {device}: quantize, or lower kv_cache_tokens or step_tokens"
        ) from error


def _load_tuned(
    checkpoint: Checkpoint,
    device: torch.device,
    options: RunnerOptions,
    shard: ModelShard | None,
    adapt: Callable[[Adaptable], None],
    memory_share: float,
) -> PagedRunner:
    with read_weights(checkpoint.weight_files(), checkpoint.index) as weights:
        kernels = make_kernels(checkpoint, checkpoint.architecture, options)
        decoder = (
            shard.decoder(weights, kernels) if shard else Decoder(checkpoint.architecture, weights, kernels)
        )
    adapt(decoder)
    layout = _cache_layout(kernels, checkpoint.architecture.window, device, options, memory_share)
    layout = shard.agree(layout) if shard else layout
    runner = kernels.runner(decoder.hidden_states, decoder.head, layout.pages)
    overlap = DEVICE_OVERLAP if choose_back_end(options) == "triton" else Overlap()
    return HostTier(runner, kernels.page_memory(), layout, overlap, kernels.exported)


def _load_general(
    checkpoint: Checkpoint, model: GeneralModel, device: torch.device, options: RunnerOptions, share: float
) -> PagedRunner:
    from forkwright.runtime.models.general.runner import GeneralRunner
    from forkwright.runtime.models.general.weights import load_model

    check_options(options, _GENERAL_RESTRICTIONS, f"transformers' code, which runs {checkpoint.name!r}")
    _check_host_memory(checkpoint, model, device, options)
    _warn_of_general_path(checkpoint, model)
    dtype = _dtype(checkpoint, device, options)
    with one_torch_thread():
        loaded = load_model(model, checkpoint.index(checkpoint.weight_files()), dtype)
    runner = GeneralRunner(model, loaded, device, dtype)
    layout = _cache_layout(runner, model.window, device, options, share)
    return HostTier(runner, runner.allocate(layout.pages), layout)


def _check_host_memory(
    checkpoint: Checkpoint, model: GeneralModel, device: torch.device, options: RunnerOptions
) -> None:
    """Before the download. The weights pass through host memory whatever the device."""
    is_float32 = options.dtype == "float32" if options.dtype else device.type == "cpu"
    needed, free = model.parameters * (4 if is_float32 else 2), available_memory()
    if needed > free:
        raise ModelError(
            f"{checkpoint.name!r} runs on transformers' code, where its weights need {needed:,} bytes "
            f"of host memory, but {free:,} are free" + (": dtype='bfloat16' needs half" if is_float32 else "")
        )


def _warn_of_general_path(checkpoint: Checkpoint, model: GeneralModel) -> None:
    message = (
        f"{checkpoint.name!r} runs on transformers' code, because {model.untuned_reason}. "
        "This is slower than the tuned decoder, and not batch-invariant."
    )
    if model.context_limit:
        message += f" Its context is limited to {model.max_context:,} tokens: {model.context_limit}."
    if checkpoint.index is not index_safetensors:
        message += " Quantized weights are expanded to floats in memory."
    logger.warning(message)


def make_kernels(
    checkpoint: Checkpoint, architecture: Architecture, options: RunnerOptions
) -> Kernels[Any, Any, Any]:
    """The kernels for the checkpoint's own architecture, or for that of its draft head."""
    check_back_end_options(options)
    back_end, device = choose_back_end(options), choose_device(options)
    if back_end == "cpu":
        return cpu_kernels(architecture.kv_groups, options)
    dtype = _dtype(checkpoint, device, options)
    if back_end == "reference":
        return ReferenceKernels(architecture.kv_groups, device, dtype)
    from forkwright.kernels.triton.backend import TritonKernels, TritonOptions

    heads = max((attention.heads for attention in architecture.attention), default=1)
    quantization = options.quantize, options.kv_cache_dtype
    triton_options = TritonOptions(
        device, dtype, step_tokens(options), *quantization, graphs=device.type == "cuda"
    )
    return TritonKernels(architecture.kv_groups, heads, triton_options)


def _dtype(checkpoint: Checkpoint, device: torch.device, options: RunnerOptions) -> torch.dtype:
    """Float16 overflows on models trained in bfloat16, and bfloat16 would round a float16 checkpoint."""
    if options.dtype:
        dtype: torch.dtype = getattr(torch, options.dtype)
        return dtype
    if device.type == "cpu":
        return torch.float32
    # A GGUF file's F16 says nothing about training.
    is_float16 = not is_gguf(checkpoint.name) and has_float16(checkpoint.weight_files())
    return torch.float16 if is_float16 else torch.bfloat16


def _free_memory(device: torch.device) -> int:
    if device.type in ("cpu", "mps"):
        return available_memory()
    torch.accelerator.empty_cache()
    return torch.accelerator.get_memory_info(device)[0]


def _cache_layout(
    kernels: PageSizes, window: int, device: torch.device, options: RunnerOptions, share: float
) -> CacheLayout:
    # Only the Triton kernels report a step's working memory, so only they can fill nearly all the rest.
    working = getattr(kernels, "working_bytes", 0) if device.type == "cuda" else 0
    fraction = GPU_POOL_FRACTION if working else CPU_POOL_FRACTION * (share if device.type == "cpu" else 1)
    sizer = PoolSizer(kernels.page_bytes, window, step_tokens(options))
    return sizer.layout(options, max(_free_memory(device) - working, 0), fraction)
