"""Choose a back end, load a checkpoint into it, and size its KV pool."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from forkwright.kernels.cpu import host
from forkwright.kernels.cpu.backend import CpuKernels, CpuOptions
from forkwright.kernels.interface import CacheShape, Kernels
from forkwright.kernels.reference import ReferenceKernels
from forkwright.protocol.errors import InputError, ModelError
from forkwright.protocol.step import PAGE_TOKENS, Runner
from forkwright.runtime.models.checkpoint import Checkpoint
from forkwright.runtime.models.decoder import Decoder
from forkwright.runtime.models.resources import available_cores, available_memory
from forkwright.runtime.models.weights import read_weights

_POOL_SHARE = 0.5
"""Of the memory left after the weights. The rest is for the user's programs and for other processes."""

_MOST_DEFAULT_PAGES = 2**17
"""Pages of a tiny model are so small that their bookkeeping would otherwise outweigh them."""

_CHOICES = {"quantize": ("int8", "int4"), "kv_cache_dtype": ("int8",), "kernels": ("cpu", "reference")}


@dataclass(frozen=True)
class RunnerOptions:
    """None leaves a choice to `load_runner`."""

    device: str | None = None
    kv_cache_tokens: int | None = None
    step_tokens: int = 256
    """The most rows in a plan."""
    threads: int | None = None
    quantize: str | None = None
    kv_cache_dtype: str | None = None
    kernels: str | None = None

    def __post_init__(self) -> None:
        for name, least in (("kv_cache_tokens", 1), ("step_tokens", 1), ("threads", 1)):
            value = getattr(self, name)
            if (value is not None or name == "step_tokens") and (type(value) is not int or value < least):
                raise InputError(f"{name} must be a positive integer, not {value!r}")
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in (None, *choices):
                raise InputError(f"{name} must be one of {choices} or None, not {getattr(self, name)!r}")


def load_runner(checkpoint: Checkpoint, options: RunnerOptions) -> Runner:
    device = _device(options.device)
    kernels = _kernels(checkpoint.architecture.cache, device, options)
    with _one_torch_thread(), read_weights(checkpoint.weight_files()) as weights:
        decoder = Decoder(checkpoint.architecture, weights, kernels)
    return kernels.runner(decoder.forward, _page_count(kernels.page_bytes, device, options.kv_cache_tokens))


@contextmanager
def _one_torch_thread() -> Iterator[None]:
    """Loading is thousands of small operations. On busy cores, each would wait for all of torch's threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _device(name: str | None) -> torch.device:
    try:
        return torch.zeros(1, device=name or "cpu").device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        raise InputError(f"device={name!r} cannot be used: {str(error).splitlines()[0]}") from error


def _kernels(cache: CacheShape, device: torch.device, options: RunnerOptions) -> Kernels[Any, Any, Any]:
    can_compile = device.type == "cpu" and host.IS_SUPPORTED
    if can_compile and options.kernels != "reference":
        threads = options.threads or available_cores()
        return CpuKernels(
            cache, CpuOptions(options.step_tokens, threads, options.quantize, options.kv_cache_dtype)
        )
    if options.kernels == "cpu":
        raise InputError(
            "kernels='cpu' needs device='cpu', Linux or macOS, and a processor with AVX2 or NEON"
        )
    if options.quantize or options.kv_cache_dtype:
        raise InputError("quantize and kv_cache_dtype are not supported by the reference kernels")
    return ReferenceKernels(cache, device)


def _page_count(page_bytes: int, device: torch.device, tokens: int | None) -> int:
    free = available_memory() if device.type == "cpu" else torch.accelerator.get_memory_info(device)[0]
    if tokens is None:
        pages = min(int(free * _POOL_SHARE) // page_bytes, _MOST_DEFAULT_PAGES)
        if pages == 0:
            raise ModelError(f"The weights leave no memory for the KV cache: {free:,} bytes are free")
        return pages
    pages = -(-tokens // PAGE_TOKENS)
    if pages * page_bytes > free:
        raise InputError(
            f"kv_cache_tokens={tokens} needs {pages * page_bytes:,} bytes, but {free:,} are free"
        )
    return pages
