"""Detects the CPU's features. Numba's `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` override them."""

import os
import platform

from llvmlite import binding
from numba import config

IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
_IS_ARM = platform.machine().lower() in ("aarch64", "arm64")


def _features() -> frozenset[str]:
    flags = config.CPU_FEATURES
    if flags is None:
        flags = binding.get_host_cpu_features().flatten() if IS_X86 else ""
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
