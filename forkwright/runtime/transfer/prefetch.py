"""Fetches a prompt's KV pages from outside the engine, once for all the sequences that share them."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable

from forkwright.protocol.step import PAGE_TOKENS
from forkwright.runtime.engine.sequence import Sequence
from forkwright.runtime.transfer.pages import KvTransfer

Fetch = Callable[[], Awaitable[None]]

Source = Callable[[Sequence, list[int], int], Fetch | None]
"""Given a sequence, its prompt's keys and how much of that is cached: how to fetch more, if there is any."""


class Prefetcher:
    """It runs on the engine's thread."""

    def __init__(self, transfer: KvTransfer, source: Source) -> None:
        self._transfer = transfer
        self._source = source
        self._in_flight: dict[Hashable, asyncio.Event] = {}

    async def fetch(self, sequence: Sequence) -> None:
        tokens = sequence.keys[: sequence.wanted_from]
        while True:
            cached = self._transfer.held(sequence.namespace, tokens)
            # Forks arrive together, and wait for one of them to fetch what they share.
            key = sequence.namespace, cached, hash(tuple(tokens[: cached + PAGE_TOKENS]))
            if key not in self._in_flight:
                break
            await self._in_flight[key].wait()
        if fetch := self._source(sequence, tokens, cached):
            self._in_flight[key] = asyncio.Event()
            try:
                await fetch()
            finally:
                self._in_flight.pop(key).set()
