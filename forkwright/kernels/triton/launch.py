"""Launches a Triton kernel with the options that all kernels share."""

from typing import Any

TILE_ELEMENTS = 1024
"""What a program of a row-wise kernel aims to hold: 16 bytes of 16-bit numbers for each of 128 threads."""


def tile_height(width: int) -> int:
    """How many rows or heads a program takes, if each is padded to `width`, a power of two."""
    return max(TILE_ELEMENTS // width, 1)


def launch(
    kernel: Any, grid: tuple[int, ...], *arguments: Any, warps: int = 4, stages: int | None = None
) -> None:
    """`stages` is how many iterations of a loop's loads are in flight, if not the target's default."""
    pipelining = {"num_stages": stages} if stages else {}
    # Whether Triton fuses multiplications and additions by default depends on its version.
    kernel[grid](*arguments, num_warps=warps, enable_fp_fusion=True, **pipelining)
