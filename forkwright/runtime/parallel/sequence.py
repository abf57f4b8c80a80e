"""Sequence parallelism: each rank holds some of every context's full-attention pages.

Page `p` belongs to rank `p % size`, so the scheduler and the radix tree see one large pool. Every rank
computes all rows, and attends to its own pages. The parts are then merged by their log-sum-exps.
"""

from array import array
from collections.abc import Sequence

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from forkwright.kernels.chunk_tables import by_page_table
from forkwright.kernels.host_tier import HostTier
from forkwright.kernels.interface import ABSENT_PAGE
from forkwright.protocol.step import CacheKind, LogitsRequest, SamplerOutput, StepPlan
from forkwright.runtime.parallel.groups import GlooGroup


def merge_attention(group: GlooGroup, outputs: Tensor, log_sums: Tensor) -> None:
    """Replace this rank's part by the whole. All ranks sum in one order, so their rows stay identical."""
    heads = log_sums.shape[1]
    parts = group.all_gather(torch.cat([log_sums, outputs.float()], dim=1))
    weights = (parts[..., :heads] - parts[..., :heads].amax(0)).exp2()
    weighted = torch.unflatten(parts[..., heads:], 2, (heads, -1)) * (weights / weights.sum(0))[..., None]
    outputs.copy_(weighted.sum(0).flatten(1))


class StripedRunner:
    """Turns a plan over the joint pool into one over this rank's, whose page 0 is `ABSENT_PAGE`."""

    def __init__(self, runner: HostTier, group: GlooGroup) -> None:
        """`group` carries pages between ranks, through host memory."""
        self._runner = runner
        self._group = group
        self.overlap = runner.overlap
        pages = runner.cache_layout.pages
        self.cache_layout = runner.cache_layout._replace(
            pages=pages._replace(full=group.size * (pages.full - 1))
        )

    def forward(self, plan: StepPlan) -> None:
        size = self._group.size
        self._send_pages([pair for pair in plan.page_copies if pair[0] % size != pair[1] % size])
        copies = [(self._own(source), self._own(target)) for source, target in plan.page_copies]
        chunks = [replace(chunk, pages=self._own_table(chunk.pages)) for chunk in plan.chunks]
        own_copies = [pair for pair in copies if ABSENT_PAGE not in pair]
        self._runner.forward(
            replace(plan, chunks=chunks, page_copies=own_copies, order=by_page_table(plan.chunks))
        )

    def sample(self, requests: Sequence[LogitsRequest]) -> Sequence[SamplerOutput]:
        return self._runner.sample(requests)

    def close(self) -> None:
        self._runner.close()

    def _own(self, page: int) -> int:
        index, rank = divmod(page, self._group.size)
        return index + 1 if rank == self._group.rank else ABSENT_PAGE

    def _own_table(self, pages: Sequence[int]) -> Sequence[int]:
        indices, ranks = np.divmod(np.asarray(pages, np.int32), np.int32(self._group.size))
        return array("i", np.where(ranks == self._group.rank, indices + 1, ABSENT_PAGE).tobytes())

    def _send_pages(self, copies: list[tuple[int, int]]) -> None:
        """A copy-on-write whose new page belongs to another rank. Each page is sent once."""
        if not (copies and self.cache_layout.page_bytes.full):
            return
        sources = sorted({source for source, _ in copies})
        own = self._runner.read(CacheKind.FULL, list(map(self._own, sources)))
        gathered = self._group.all_gather(torch.from_numpy(own)).numpy()
        for source, target in copies:
            if self._own(target) != ABSENT_PAGE:
                content = gathered[source % self._group.size, sources.index(source)]
                self._runner.write(CacheKind.FULL, [self._own(target)], content[None])
