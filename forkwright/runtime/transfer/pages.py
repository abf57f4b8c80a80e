"""Copies a prefix's KV pages out of an engine, and into one. It runs on the engine's thread."""

import asyncio
import hashlib
from contextlib import suppress
from importlib.metadata import version
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forkwright.hub.digests import content_digests, model_files
from forkwright.hub.disk_cache import source_digest
from forkwright.kernels.cpu import host
from forkwright.kernels.host_tier import HostTier
from forkwright.protocol.errors import InputError
from forkwright.protocol.step import PAGE_TOKENS, CacheKind, LogitsRequest, Pools, SamplerOutput
from forkwright.radix import Namespace, pages_for
from forkwright.runtime.context import EngineContext
from forkwright.runtime.engine.sequence import Sequence

_ADMIT_TIMEOUT_SECONDS = 10
"""How long pages wait for room in the pool. After that, their sequence is scheduled without them."""
_POLL_SECONDS = 0.02


class Prefix(NamedTuple):
    """The KV of `tokens`, less the first pages, which the receiver has."""

    fingerprint: str
    namespace: Namespace
    tokens: list[int]
    first_page: int
    contents: Pools[NDArray[np.uint8]]
    """Pages by bytes. Of the other groups, those that it takes to resume after `tokens`."""

    def first_pages(self, count: int) -> "Prefix":
        """For a model with full attention only, since the other groups cannot be cut."""
        tokens = self.tokens[: (self.first_page + count) * PAGE_TOKENS]
        return self._replace(tokens=tokens, contents=self.contents._replace(full=self.contents.full[:count]))


class KvTransfer:
    """It refuses pages from another model. Creating one may read every weight file, for its digest."""

    def __init__(self, context: EngineContext) -> None:
        if not isinstance(memory := context.engine.runner, HostTier):
            raise InputError("Pages cannot be transferred to or from a model that is split between ranks")
        self._memory = memory
        self._engine = context.engine
        self._cache = context.engine.scheduler.cache
        self.page_key = _page_key(context, memory)
        """A digest of all that decides a page's bytes, besides its tokens and namespace."""
        # An engine is asked for an adapter by number, so both must mean the same one by it.
        adapters = [context.adapters.find(name) for name in context.options.adapters or ()]
        self.fingerprint = f"{self.page_key} {adapters}"

    def held(self, namespace: Namespace, tokens: list[int]) -> int:
        return self._cache.match(namespace, tokens, len(tokens)).length

    async def compute(self, sequence: Sequence) -> None:
        """Bring all of the sequence's tokens into the cache."""
        await self._engine.complete(_PrefillJob(sequence))
        self._engine.release(sequence)

    def export(self, namespace: Namespace, tokens: list[int], first_page: int = 0) -> Prefix:
        """The pages of the longest cached prefix of `tokens`, from `first_page` on."""
        match = self._cache.match(namespace, tokens, len(tokens))
        table = self._cache.acquire(namespace, match)
        pages = Pools(table.pages[first_page:], *table.checkpoint_pages())
        self._cache.release(table)
        contents = Pools(*map(self._memory.read, CacheKind, pages))
        return Prefix(self.fingerprint, namespace, tokens[: match.length], first_page, contents)

    def read(self, sequence: Sequence, pages: slice) -> NDArray[np.uint8]:
        """Some of the full-attention pages that a sequence holds."""
        assert sequence.table
        return self._memory.read(CacheKind.FULL, [node.page for node in sequence.table.nodes[pages]])

    def shapes(self, length: int, first_page: int) -> Pools[tuple[int, int]]:
        """Those of the `contents` of a prefix of `length` tokens."""
        windows = self._cache.windows
        counts = (
            max(pages_for(length) - first_page, 0),
            len(windows.visible_pages(length)) if windows else 0,
            int(bool(self._cache.states and length)),
        )
        return Pools(*zip(counts, self._cache.layout.page_bytes, strict=True))

    async def admit_when_room(self, namespace: Namespace, prefix: Prefix) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(_ADMIT_TIMEOUT_SECONDS):
                while not self.admit(namespace, prefix):
                    await asyncio.sleep(_POLL_SECONDS)
                return True
        return False

    def admit(self, namespace: Namespace, prefix: Prefix) -> bool:
        """Cache what is new in the prefix. False if the pool has no room for it now."""
        self._check(namespace, prefix)
        length = len(prefix.tokens)
        match = self._cache.match(namespace, prefix.tokens, length)
        kept = match.length // PAGE_TOKENS
        # The pages that the prefix follows on from may have been evicted since it was asked for.
        if match.length == length or kept < prefix.first_page:
            return True
        table = self._cache.acquire_for_import(namespace, match.nodes[:kept], length)
        try:
            if not self._engine.scheduler.make_room(table, length):
                return False
            self._cache.reserve(table, length)
            self._memory.move(self._cache.take_copies().page_moves)
            new = prefix.contents._replace(full=prefix.contents.full[kept - prefix.first_page :])
            pages = Pools(table.pages[kept:], *table.checkpoint_pages())
            for kind in CacheKind:
                self._memory.write(kind, pages[kind], new[kind])
            self._cache.commit(table, prefix.tokens, length)
            return True
        finally:
            self._cache.release(table)

    def _check(self, namespace: Namespace, prefix: Prefix) -> None:
        if prefix.fingerprint != self.fingerprint:
            raise InputError(
                "The pages are from another model, or from one with other adapters, kernels or precision"
            )
        if prefix.namespace != namespace:
            raise InputError("The pages are from another cache namespace: their adapter or salt differs")
        shapes = self.shapes(len(prefix.tokens), prefix.first_page)
        for contents, (count, size) in zip(prefix.contents, shapes, strict=True):
            if contents.shape != (count, size) or contents.dtype != np.uint8:
                raise InputError(f"The prefix should have {count} pages of {size} bytes")


class _PrefillJob:
    """A job that only needs its KV. It asks for the last position's logits to learn when that is computed."""

    may_run_ahead = False

    def __init__(self, sequence: Sequence) -> None:
        self.sequence = sequence

    @property
    def finished(self) -> bool:
        return self.sequence.wanted_from == len(self.sequence.tokens)

    def wanted(self, start: int, stop: int) -> list[int]:
        return list(range(max(start, self.sequence.wanted_from), stop))

    def logits_request(self, position: int) -> LogitsRequest:
        return LogitsRequest()

    def commit(self, outputs: dict[int, SamplerOutput]) -> None:
        self.sequence.wanted_from += len(outputs)


def _page_key(context: EngineContext, memory: HostTier) -> str:
    checkpoint, options = context.checkpoint, context.options
    precision = options.dtype, options.quantize, options.kv_cache_dtype, options.activations
    code = (
        source_digest("kernels", "runtime/models"),
        None if checkpoint.summary.is_tuned else version("transformers"),
    )
    layout = memory.page_format, memory.cache_layout.page_bytes
    rounding = sorted(host.FEATURES)  # Processors differ in how they round activations.
    facts = content_digests(model_files(checkpoint.name)), precision, rounding, code, layout
    return hashlib.sha256(repr(facts).encode()).hexdigest()
