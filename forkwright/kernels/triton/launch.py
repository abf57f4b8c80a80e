"""The options that every kernel is launched with."""

from typing import Any


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, warps: int = 4) -> None:
    # Whether Triton fuses multiplications with additions unasked depends on its version.
    kernel[grid](*arguments, num_warps=warps, enable_fp_fusion=True)
