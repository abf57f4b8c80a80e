"""Divides memory among the cache groups' pools."""

from bisect import bisect_right
from dataclasses import dataclass

from forkwright.protocol.errors import InputError, ModelError
from forkwright.protocol.step import PAGE_TOKENS, CacheLayout, Pools
from forkwright.radix import pages_for, window_span
from forkwright.runtime.models.resources import available_memory
from forkwright.runtime.options import RunnerOptions

CPU_POOL_FRACTION = 0.5
"""The KV pool's default fraction of the memory left after the weights. Other processes need the rest."""

GPU_POOL_FRACTION = 0.9
"""The same on a GPU, of the memory left after the weights and a step's working memory."""

_MAX_DEFAULT_PAGES = 2**17
"""Caps the default pool, since a tiny model's pages are smaller than their bookkeeping."""

_WINDOW_SEQUENCES = 4
"""The window pool has half as many pages as the full one, but room for this many long sequences."""

_TOKENS_PER_STATE = 256
_MIN_STATES = 4
_MAX_STATES = 1024
"""Enough for 256 sequences to run a step ahead, with a quarter of the pool left for checkpoints."""


@dataclass(frozen=True)
class PoolSizer:
    page_bytes: Pools[int]
    window: int
    step_tokens: int

    def layout(self, options: RunnerOptions, free: int, default_fraction: float) -> CacheLayout:
        host_pages = self.for_tokens("host_cache_tokens", options.host_cache_tokens or 0, available_memory())
        if options.kv_cache_tokens:
            pages = self.for_tokens("kv_cache_tokens", options.kv_cache_tokens, free)
        else:
            pages = self.for_memory(int(free * default_fraction))
        return CacheLayout(pages, host_pages, self.page_bytes, self.window)

    def bytes_of(self, pages: Pools[int]) -> int:
        return sum(count * size for count, size in zip(pages, self.page_bytes, strict=True))

    def for_tokens(self, option: str, tokens: int, free: int) -> Pools[int]:
        """The pools for as many tokens as `option` asks for."""
        pages = self._pools(pages_for(tokens), self._states(tokens, free) if tokens else 0)
        if (needed := self.bytes_of(pages)) > free:
            raise InputError(f"{option}={tokens} needs {needed:,} bytes, but {free:,} are free")
        return pages

    def for_memory(self, budget: int) -> Pools[int]:
        """The largest pools that fit. Recurrent states take at most half of the budget."""
        states = self._states(_MAX_DEFAULT_PAGES * PAGE_TOKENS, budget)
        counts = range(1, _MAX_DEFAULT_PAGES + 1)
        pages = bisect_right(counts, budget, key=lambda count: self.bytes_of(self._pools(count, states)))
        if pages == 0:
            raise ModelError(f"The weights leave no memory for the KV cache: it may take {budget:,} bytes")
        return self._pools(pages, states)

    def _pools(self, pages: int, states: int) -> Pools[int]:
        least = _WINDOW_SEQUENCES * window_span(self.window, self.step_tokens)
        return Pools(pages, min(pages, max(pages // 2, least)) if self.window else 0, states)

    def _states(self, tokens: int, budget: int) -> int:
        if not self.page_bytes.recurrent:
            return 0
        affordable = budget // 2 // self.page_bytes.recurrent
        return max(min(tokens // _TOKENS_PER_STATE, affordable, _MAX_STATES), _MIN_STATES)
