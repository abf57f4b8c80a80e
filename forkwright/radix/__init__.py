"""The KV cache's bookkeeping: which page holds which tokens, and who is using it."""

from forkwright.radix.cache import PageTable, RadixCache, pages_for
from forkwright.radix.tree import Match, Namespace, common_length

__all__ = ["Match", "Namespace", "PageTable", "RadixCache", "common_length", "pages_for"]
