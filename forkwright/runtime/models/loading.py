"""Choose a back end, load a checkpoint into it, and size its KV pool."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any, Protocol

import torch

from forkwright.kernels.cpu import host
from forkwright.kernels.cpu.backend import CpuKernels, CpuOptions
from forkwright.kernels.host_tier import HostTier
from forkwright.kernels.interface import Kernels
from forkwright.kernels.reference.backend import ReferenceKernels
from forkwright.protocol.errors import InputError, ModelError
from forkwright.protocol.step import CacheLayout, PagedRunner, Pools
from forkwright.runtime.models.checkpoint import Checkpoint
from forkwright.runtime.models.decoder import Decoder
from forkwright.runtime.models.general.model import GeneralModel
from forkwright.runtime.models.pool_sizes import PoolSizer
from forkwright.runtime.models.resources import available_cores, available_memory
from forkwright.runtime.models.weights import Weights, index_safetensors, read_weights
from forkwright.runtime.options import RunnerOptions

logger = logging.getLogger("forkwright")

_CPU_POOL_FRACTION = 0.5
"""The KV pool's default fraction of the memory left after the weights. Other processes need the rest."""

_GPU_POOL_FRACTION = 0.9
"""The same on a GPU, of the memory left after the weights and a step's working memory."""

_CPU_STEP_TOKENS = 256
_GPU_STEP_TOKENS = 2048

# For each back end, the options that it does not support, or supports with only some values.
_RESTRICTIONS: dict[str, dict[str, tuple[str, ...]]] = {
    "cpu": {"kv_cache_dtype": ("int8",), "dtype": ()},
    "triton": {},
    "reference": {"quantize": (), "kv_cache_dtype": ()},
}

_GENERAL_RESTRICTIONS = {"quantize": (), "kv_cache_dtype": (), "kernels": ("reference",)}

_REQUIREMENTS = {
    "cpu": "device='cpu', Linux or macOS, and a processor with AVX2 or NEON",
    "triton": "Triton and a GPU of compute capability 8.0 or more, or TRITON_INTERPRET=1 on the CPU",
}


class ModelShard(Protocol):
    """A rank's hooks into `load_runner`: to build a sharded decoder, and to agree on the pool's size."""

    def decoder(self, weights: Weights, kernels: Kernels[Any, Any, Any]) -> Decoder[Any, Any, Any]: ...

    def agree(self, own: CacheLayout) -> CacheLayout: ...


class PageSizes(Protocol):
    @property
    def page_bytes(self) -> Pools[int]: ...


def default_step_tokens(options: RunnerOptions) -> int:
    """The default token budget of a step. A GPU needs a much larger one than a CPU to stay busy."""
    back_end = _back_end(choose_device(options.device, options.kernels), options.kernels)
    return _GPU_STEP_TOKENS if back_end == "triton" else _CPU_STEP_TOKENS


def load_runner(
    checkpoint: Checkpoint,
    options: RunnerOptions,
    shard: ModelShard | None = None,
    adapt: Callable[[Decoder[Any, Any, Any]], None] = lambda decoder: None,
    memory_share: float = 1.0,
) -> PagedRunner:
    """Load the weights, call `adapt` to load any adapters, and size the KV pool from the memory left.

    `memory_share` scales a CPU's default pool, for a process that shares its machine with other replicas.
    """
    device = choose_device(options.device, options.kernels)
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
    adapt: Callable[[Decoder[Any, Any, Any]], None],
    memory_share: float,
) -> PagedRunner:
    with _one_torch_thread(), read_weights(checkpoint.weight_files(), checkpoint.index) as weights:
        # Shards use no CUDA graphs, since capturing collectives is untested.
        kernels = _kernels(checkpoint, device, options, graphs=device.type == "cuda" and not shard)
        decoder = (
            shard.decoder(weights, kernels) if shard else Decoder(checkpoint.architecture, weights, kernels)
        )
    adapt(decoder)
    layout = _cache_layout(kernels, checkpoint.architecture.window, device, options, memory_share)
    layout = shard.agree(layout) if shard else layout
    runner = kernels.runner(decoder.hidden_states, decoder.head, layout.pages)
    return HostTier(runner, kernels.page_memory(), layout)


def _load_general(
    checkpoint: Checkpoint, model: GeneralModel, device: torch.device, options: RunnerOptions, share: float
) -> PagedRunner:
    from forkwright.runtime.models.general.runner import GeneralRunner
    from forkwright.runtime.models.general.weights import load_model

    _check_options(options, _GENERAL_RESTRICTIONS, f"transformers' code, which runs {checkpoint.name!r}")
    _check_host_memory(checkpoint, model, device, options)
    _warn_of_general_path(checkpoint, model)
    dtype = _dtype(checkpoint, device, options)
    with _one_torch_thread():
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


@contextmanager
def _one_torch_thread() -> Iterator[None]:
    """Loading is thousands of small operations. On busy cores, each would wait for all of torch's threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def choose_device(name: str | None, kernels: str | None) -> torch.device:
    """Default to CUDA (which includes ROCm) or the CPU. Other accelerators have no fast kernels."""
    name = name or ("cuda" if kernels != "cpu" and torch.cuda.is_available() else "cpu")
    try:
        return torch.zeros(1, device=name).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        raise InputError(f"device={name!r} cannot be used: {str(error).splitlines()[0]}") from error


def _back_end(device: torch.device, wanted: str | None) -> str:
    has_triton = find_spec("triton") is not None
    fast = {
        "cpu": device.type == "cpu" and host.IS_SUPPORTED,
        "triton": has_triton and device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0),
    }
    if wanted is None:
        return next((name for name, runs in fast.items() if runs), "reference")
    is_interpreted = has_triton and device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    if not fast.get(wanted, True) and not (wanted == "triton" and is_interpreted):
        raise InputError(f"kernels={wanted!r} needs {_REQUIREMENTS[wanted]}")
    return wanted


def _kernels(
    checkpoint: Checkpoint, device: torch.device, options: RunnerOptions, graphs: bool
) -> Kernels[Any, Any, Any]:
    back_end, architecture = _back_end(device, options.kernels), checkpoint.architecture
    _check_options(options, _RESTRICTIONS[back_end], f"the {back_end} kernels")
    step_tokens = options.step_tokens or default_step_tokens(options)
    quantization = options.quantize, options.kv_cache_dtype
    if back_end == "cpu":
        threads = options.threads or available_cores()
        return CpuKernels(
            architecture.kv_groups, CpuOptions(step_tokens, threads, *quantization, options.activations)
        )
    dtype = _dtype(checkpoint, device, options)
    if back_end == "reference":
        return ReferenceKernels(architecture.kv_groups, device, dtype)
    from forkwright.kernels.triton.backend import TritonKernels, TritonOptions

    heads = max(attention.heads for attention in architecture.attention)
    triton_options = TritonOptions(device, dtype, step_tokens, *quantization, graphs=graphs)
    return TritonKernels(architecture.kv_groups, heads, triton_options)


def _check_options(options: RunnerOptions, restrictions: Mapping[str, tuple[str, ...]], user: str) -> None:
    for name, supported in restrictions.items():
        value = getattr(options, name)
        if value and value not in supported:
            raise InputError(f"{name}={value!r} is not supported by {user}")


def _dtype(checkpoint: Checkpoint, device: torch.device, options: RunnerOptions) -> torch.dtype:
    """Float16 overflows on models trained in bfloat16, and bfloat16 would round a float16 checkpoint."""
    if options.dtype:
        dtype: torch.dtype = getattr(torch, options.dtype)
        return dtype
    if device.type == "cpu":
        return torch.float32
    return torch.float16 if checkpoint.is_float16() else torch.bfloat16


def _free_memory(device: torch.device) -> int:
    if device.type in ("cpu", "mps"):
        return available_memory()
    torch.accelerator.empty_cache()
    return torch.accelerator.get_memory_info(device)[0]


def _cache_layout(
    kernels: PageSizes, window: int, device: torch.device, options: RunnerOptions, share: float
) -> CacheLayout:
    sizer = PoolSizer(kernels.page_bytes, window, options.step_tokens or default_step_tokens(options))
    host_pages = sizer.for_tokens("host_cache_tokens", options.host_cache_tokens or 0, available_memory())
    # Only the Triton kernels report a step's working memory, so only they can fill nearly all the rest.
    working = getattr(kernels, "working_bytes", 0) if device.type == "cuda" else 0
    free = max(_free_memory(device) - working, 0)
    if options.kv_cache_tokens:
        pages = sizer.for_tokens("kv_cache_tokens", options.kv_cache_tokens, free)
    else:
        cpu_fraction = _CPU_POOL_FRACTION * (share if device.type == "cpu" else 1)
        pages = sizer.for_memory(int(free * (_GPU_POOL_FRACTION if working else cpu_fraction)))
    return CacheLayout(pages, host_pages, kernels.page_bytes, window)
