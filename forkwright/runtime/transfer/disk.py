"""The radix cache's disk tier. Long prompts are written as they are computed, and read back on a miss."""

import asyncio
import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import takewhile

import numpy as np

from forkwright.hub.disk_cache import DiskCache
from forkwright.protocol.step import Chunk, Pools
from forkwright.runtime.context import EngineContext
from forkwright.runtime.engine.sequence import Sequence
from forkwright.runtime.transfer.entries import BLOCK_PAGES, BLOCK_TOKENS, Arrays, EntryFiles, EntryNames
from forkwright.runtime.transfer.pages import KvTransfer, Prefix
from forkwright.runtime.transfer.prefetch import Fetch, Prefetcher

logger = logging.getLogger("forkwright")

MIN_TOKENS = 256
"""A shorter context is not worth a file."""

_MAX_QUEUED_BYTES = 2**29
"""Past this, entries wait for a later step, so that a slow disk neither fills memory nor slows the engine."""

_SLICE_BYTES = 2**27
"""A long prefix enters the pool in slices, so that other sequences' steps run between them."""


class DiskTier:
    """The engine's thread only looks for files and copies pages. Other threads read and write."""

    def __init__(self, context: EngineContext, folder: DiskCache) -> None:
        cache = context.engine.scheduler.cache
        self._folder = folder
        self._files = EntryFiles(folder)
        self._transfer = KvTransfer(context)
        self._needs_checkpoints = cache.needs_checkpoints
        self._block_bytes = max(BLOCK_PAGES * cache.layout.page_bytes.full, 1)
        self._readers = context.workers
        self._writer = ThreadPoolExecutor(1, "forkwright-disk")
        self._queued: dict[str, int] = {}
        """The sizes of the entries that the writer has yet to finish."""
        self._has_warned = False
        self.prefetch = Prefetcher(self._transfer, self._plan).fetch

    def store(self, sequence: Sequence, chunk: Chunk, is_finished: bool) -> None:
        """Call it after a step, while the sequence holds its pages: later they might be evicted."""
        length = sequence.computed
        checkpoints = [*sequence.checkpoints_in(chunk), *[length] * is_finished] * self._needs_checkpoints
        has_new_block = chunk.start // BLOCK_TOKENS < length // BLOCK_TOKENS
        if length < MIN_TOKENS or not (has_new_block or checkpoints or is_finished):
            return
        # The end of a prompt that is larger than the folder would only evict itself.
        length = min(length, self._folder.limit * 7 // 8 // self._block_bytes * BLOCK_TOKENS)
        names = EntryNames(self._transfer.page_key, sequence.namespace, sequence.keys[:length])
        entries: dict[str, Arrays] = {}
        for name, arrays in self._missing(sequence, names, [at for at in checkpoints if at <= length]):
            entries[name], self._queued[name] = arrays, sum(each.nbytes for each in arrays)
        self._writer.submit(self._write, entries, names.blocks)

    def close(self) -> None:
        """Waits for the queued entries."""
        self._writer.shutdown()

    def _missing(
        self, sequence: Sequence, names: EntryNames, checkpoints: list[int]
    ) -> Iterator[tuple[str, Arrays]]:
        for index, name in enumerate(names.blocks):
            if not self._has(name) and not self._is_queue_full():
                yield (
                    name,
                    [self._transfer.read(sequence, slice(index * BLOCK_PAGES, (index + 1) * BLOCK_PAGES))],
                )
        for length in sorted(at for at in checkpoints if at >= MIN_TOKENS):
            # A call leaves several that lie close together. The first serves the most prompts.
            nearby = map(names.checkpoint, range(length, length - BLOCK_TOKENS, -1))
            if not any(map(self._has, nearby)) and not self._is_queue_full():
                first_page = length // BLOCK_TOKENS * BLOCK_PAGES
                prefix = self._transfer.export(sequence.namespace, sequence.keys[:length], first_page)
                if len(prefix.tokens) == length:
                    yield names.checkpoint(length), prefix.contents

    def _has(self, name: str) -> bool:
        return name in self._queued or self._folder.has(name)

    def _is_queue_full(self) -> bool:
        return sum(self._queued.copy().values()) >= _MAX_QUEUED_BYTES

    def _write(self, entries: dict[str, Arrays], blocks: list[str]) -> None:
        try:
            self._files.mark_used(blocks)
            for name, arrays in entries.items():
                self._files.write(name, arrays)
            self._files.mark_used(dict.fromkeys([*blocks, *entries] if entries else []))
        except OSError as error:
            if not self._has_warned:
                logger.warning("KV pages cannot be kept in %s: %s", self._folder.folder, error.strerror)
            self._has_warned = True
        finally:
            for name in entries:
                del self._queued[name]

    def _plan(self, sequence: Sequence, tokens: list[int], cached: int) -> Fetch | None:
        if len(tokens) - cached < BLOCK_TOKENS:
            return None
        names, first = EntryNames(self._transfer.page_key, sequence.namespace, tokens), cached // BLOCK_TOKENS
        length = (first + len(list(takewhile(self._has, names.blocks[first:])))) * BLOCK_TOKENS
        if self._needs_checkpoints:
            candidates = range(min(length + BLOCK_TOKENS - 1, len(tokens)), cached, -1)
            length = next((at for at in candidates if self._has(names.checkpoint(at))), 0)
        return partial(self._fetch, sequence, names, first, length) if length > cached else None

    async def _fetch(self, sequence: Sequence, names: EntryNames, first_block: int, length: int) -> None:
        loop = asyncio.get_running_loop()
        if not self._queued.keys().isdisjoint(names.blocks) or (self._needs_checkpoints and self._queued):
            await loop.run_in_executor(self._writer, lambda: None)
        # Without its checkpoint a slice is of no use, so such a prefix comes whole.
        step = length if self._needs_checkpoints else max(_SLICE_BYTES // self._block_bytes, 1) * BLOCK_TOKENS
        for start in range(first_block * BLOCK_TOKENS, length, step):
            tokens = sequence.keys[: min(start + step, length)]
            read = partial(self._read, sequence, names, start // BLOCK_TOKENS, tokens)
            prefix = await loop.run_in_executor(self._readers, read)
            if not (prefix and await self._transfer.admit_when_room(sequence.namespace, prefix)):
                return
            if len(prefix.tokens) < len(tokens):
                return

    def _read(
        self, sequence: Sequence, names: EntryNames, first_block: int, tokens: list[int]
    ) -> Prefix | None:
        """As much of `tokens` as can be resumed from the entries that are whole."""
        first_page = first_block * BLOCK_PAGES
        contents = Pools(
            *(np.empty(each, np.uint8) for each in self._transfer.shapes(len(tokens), first_page))
        )
        prefix = Prefix(self._transfer.fingerprint, sequence.namespace, tokens, first_page, contents)
        pages = 0
        for name in names.blocks[first_block : len(tokens) // BLOCK_TOKENS]:
            if not self._files.read(name, [contents.full[pages : pages + BLOCK_PAGES]]):
                return None if self._needs_checkpoints else prefix.first_pages(pages)
            pages += BLOCK_PAGES
        if not self._needs_checkpoints:
            return prefix
        rest = contents._replace(full=contents.full[pages:])
        return prefix if self._files.read(names.checkpoint(len(tokens)), rest) else None
