"""Chooses a device and a back end. torch takes seconds to import, so it is asked only if a GPU may exist."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING

from forkwright.kernels.cpu import host
from forkwright.protocol.errors import InputError
from forkwright.runtime.options import RunnerOptions

if TYPE_CHECKING:
    import torch

_CPU_STEP_TOKENS = 256
_GPU_STEP_TOKENS = 2048

Restrictions = Mapping[str, tuple[str, ...]]
"""The options that are not supported, or only with some values."""

_RESTRICTIONS: dict[str, Restrictions] = {
    "cpu": {"kv_cache_dtype": ("int8",), "dtype": ()},
    "triton": {"activations": ()},
    "reference": {"quantize": (), "kv_cache_dtype": (), "activations": ()},
}

_REQUIREMENTS = {
    "cpu": "device='cpu', Linux or macOS, and a processor with AVX2 or NEON",
    "triton": "Triton and a GPU of compute capability 8.0 or more, or TRITON_INTERPRET=1 on the CPU",
}


def device_name(options: RunnerOptions) -> str:
    """Default to CUDA (which includes ROCm) or the CPU. Other accelerators have no fast kernels."""
    return options.device or ("cuda" if options.kernels != "cpu" and _has_gpu() else "cpu")


def choose_device(options: RunnerOptions) -> torch.device:
    import torch

    name = device_name(options)
    try:
        return torch.zeros(1, device=name).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        raise InputError(f"device={name!r} cannot be used: {str(error).splitlines()[0]}") from error


def choose_back_end(options: RunnerOptions) -> str:
    if device_name(options) == "cpu" and options.kernels in (None, "cpu") and host.IS_SUPPORTED:
        return "cpu"
    return _back_end(choose_device(options), options.kernels)


def default_step_tokens(options: RunnerOptions) -> int:
    """The default token budget of a step. A GPU needs a much larger one than a CPU to stay busy."""
    return _GPU_STEP_TOKENS if choose_back_end(options) == "triton" else _CPU_STEP_TOKENS


def step_tokens(options: RunnerOptions) -> int:
    return options.step_tokens or default_step_tokens(options)


def check_back_end_options(options: RunnerOptions) -> None:
    back_end = choose_back_end(options)
    check_options(options, _RESTRICTIONS[back_end], f"the {back_end} kernels")


def check_options(options: RunnerOptions, restrictions: Restrictions, user: str) -> None:
    for name, supported in restrictions.items():
        value = getattr(options, name)
        if value and value not in supported:
            raise InputError(f"{name}={value!r} is not supported by {user}")


def _has_gpu() -> bool:
    if "torch" not in sys.modules and not _has_gpu_driver():
        return False
    import torch

    return torch.cuda.is_available()


def _has_gpu_driver() -> bool:
    """NVIDIA's driver library, or the device file that ROCm needs, natively or under WSL."""
    with suppress(OSError):
        return bool(ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"))
    return sys.platform == "win32" or any(map(os.path.exists, ("/dev/kfd", "/dev/dxg")))


def _back_end(device: torch.device, wanted: str | None) -> str:
    import torch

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
