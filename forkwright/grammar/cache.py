"""A cache of compiled grammars in which threads that ask for the same one share a single compilation."""

import copy
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import lru_cache

from forkwright.grammar.grammar import Grammar
from forkwright.protocol.errors import GrammarError

CACHED_GRAMMARS = 128
REFUSAL_SECONDS = 30.0
"""How long a refusal is cached. It expires because a compilation may time out only for a busy machine."""


@dataclass
class _CacheEntry:
    lock: threading.Lock = field(default_factory=threading.Lock)
    grammar: Grammar | None = None
    refusal: GrammarError | None = None
    refused_at: float = 0.0


class GrammarCache:
    """Keeps the most recently used grammars and refusals."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entry = lru_cache(CACHED_GRAMMARS)(lambda _key: _CacheEntry())

    def get(self, key: Hashable, build: Callable[[], Grammar]) -> Grammar:
        """Return the grammar for `key` or raise its refusal, calling `build` only if neither is cached."""
        with self._lock:
            entry = self._entry(key)
        with entry.lock:
            if entry.grammar is not None:
                return entry.grammar
            # Errors are copied so that callers share no traceback, and the cache keeps no frames alive.
            if entry.refusal is not None and time.monotonic() - entry.refused_at < REFUSAL_SECONDS:
                raise copy.copy(entry.refusal)
            try:
                entry.grammar = build()
            except GrammarError as error:
                entry.refusal, entry.refused_at = copy.copy(error), time.monotonic()
                raise
            return entry.grammar

    def clear(self) -> None:
        self._entry.cache_clear()
