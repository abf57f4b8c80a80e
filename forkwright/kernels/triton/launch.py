"""Launches a Triton kernel with the options that all kernels share."""

from typing import Any


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, warps: int = 4) -> None:
    # Whether Triton fuses multiplications and additions by default depends on its version.
    kernel[grid](*arguments, num_warps=warps, enable_fp_fusion=True)
