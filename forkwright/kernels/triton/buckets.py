"""The sizes that steps are padded to, and how each size's work is divided among the GPU's programs."""

from typing import NamedTuple

import torch
import triton

from forkwright.kernels.interface import KvGroups
from forkwright.kernels.triton.tasks import TaskPlanner
from forkwright.protocol.step import CacheKind

_PROGRAMS_PER_SM = 4

MIN_LANES = 16
"""The smallest height that `tl.dot` accepts."""


class Tiling(NamedTuple):
    """How one cache group's attention is divided."""

    lanes: tuple[int, ...]
    """The heights of attention's tiles: a low one for decoding, and if rows are many a tall one for prefill.

    A lane is one head of one row.
    """
    division: TaskPlanner


class Bucket(NamedTuple):
    """A padded step size. Steps in a bucket share a CUDA graph."""

    rows: int
    chunk_programs: int
    """How many chunks a recurrent kernel computes side by side."""
    tilings: dict[CacheKind, Tiling]
    """One for each KV group that has layers."""


def buckets(
    step_tokens: int, heads: int, groups: KvGroups, dtype: torch.dtype, processors: int
) -> list[Bucket]:
    """The buckets: powers of two up to 8 rows, then four sizes per doubling, at least 8 apart."""
    sizes = [1]
    while sizes[-1] < step_tokens:
        size = sizes[-1]
        sizes.append(min(size + max(min(size, 8), 2 ** size.bit_length() // 8), step_tokens))

    def tiling(rows: int, kind: CacheKind) -> Tiling:
        cache = groups[kind]
        group = heads // cache.kv_heads
        low = max(MIN_LANES, triton.next_power_of_2(group))
        tall = low if rows * group <= low else max(low, _most_lanes(cache.head_size * dtype.itemsize))
        wanted_tasks = triton.cdiv(_PROGRAMS_PER_SM * processors, cache.kv_heads)
        return Tiling(
            tuple(sorted({low, tall})), TaskPlanner(tall // group, wanted_tasks, kind, low // group)
        )

    kinds = [CacheKind(index) for index, cache in enumerate(groups) if cache.layers]
    return [
        Bucket(rows, min(rows, processors), {kind: tiling(rows, kind) for kind in kinds}) for rows in sizes
    ]


def _most_lanes(head_bytes: int) -> int:
    """The tile of queries lives in shared memory, so wide heads get fewer lanes."""
    return 128 if head_bytes <= 256 else 64 if head_bytes <= 512 else MIN_LANES
