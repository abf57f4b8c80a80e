"""The KV cache's bookkeeping: which page holds which tokens, and who is using it."""

from forkwright.radix.cache import RadixCache
from forkwright.radix.table import PageTable, pages_for
from forkwright.radix.tree import Match, Namespace, common_length
from forkwright.radix.windows import window_span

__all__ = ["Match", "Namespace", "PageTable", "RadixCache", "common_length", "pages_for", "window_span"]
