"""Detects the CPU's features. Numba's `NUMBA_CPU_FEATURES` overrides them."""

import ctypes
import os
import platform
import sys

from llvmlite import binding
from numba import config

IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
_IS_ARM = platform.machine().lower() in ("aarch64", "arm64")


# For each of Arm's extensions: its entry and bit in Linux's auxiliary vector, and its name in macOS.
_ARM_FEATURES = {"dotprod": (16, 20, "FEAT_DotProd"), "i8mm": (26, 13, "FEAT_I8MM")}


def sysctl(name: str) -> int:
    """One of macOS's numbers, or 0 if the system has none of that name."""
    if sys.platform != "darwin":
        return 0
    value, size = ctypes.c_int32(0), ctypes.c_size_t(4)
    ctypes.CDLL(None).sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(size), None, None)
    return value.value


def _has_arm_feature(entry: int, bit: int, name: str) -> bool:
    if sys.platform == "linux":
        return bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(entry)) >> bit & 1)
    return bool(sysctl(f"hw.optional.arm.{name}"))


def _features() -> frozenset[str]:
    flags = config.CPU_FEATURES
    if flags is None and not IS_X86:
        return frozenset(
            name for name, places in _ARM_FEATURES.items() if _IS_ARM and _has_arm_feature(*places)
        )
    if flags is None and not config.ENABLE_AVX:
        return frozenset()
    if flags is None:
        flags = binding.get_host_cpu_features().flatten()
    return frozenset(flag[1:] for flag in flags.split(",") if flag.startswith("+"))


FEATURES = _features()

IS_SUPPORTED = os.name == "posix" and (_IS_ARM or {"avx2", "fma", "f16c"} <= FEATURES)

HAS_PAIR_PRODUCTS = "avx2" in FEATURES
"""Whether the CPU has `pmaddwd`, which multiplies twice as many int16 per instruction as floats."""

HAS_VNNI = bool({"avx512vnni", "avxvnni"} & FEATURES)
"""Whether it multiplies int8 or int16 and adds the products to int32 sums in one instruction."""

HAS_SIGNED_DOT = "dotprod" in FEATURES
"""Whether it has Arm's `sdot`, which does the same for int8."""

ACCUMULATORS = 24 if "avx512f" in FEATURES else 6
"""How many accumulator vectors fit in registers beside their operands.

They take 24 of AVX-512's 32 registers, 12 of AVX2's 16 and 24 of NEON's 32.
"""

TILE_ROWS = min(ACCUMULATORS, 12)
