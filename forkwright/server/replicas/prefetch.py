"""Disaggregated prefill: a decode replica has a prefill replica compute a prompt and send its KV pages."""

import asyncio
import logging
from collections.abc import Mapping
from functools import partial

from forkwright.protocol.errors import Error
from forkwright.protocol.step import PAGE_TOKENS
from forkwright.runtime.engine.sequence import Sequence
from forkwright.runtime.transfer.pages import KvTransfer, Prefix
from forkwright.runtime.transfer.prefetch import Fetch, Prefetcher
from forkwright.server.replicas.messages import PrefillPeers, ReplicaHandle
from forkwright.server.replicas.routing import Router, hash_tokens

logger = logging.getLogger("forkwright")


class RemotePrefill:
    """Fetches a prompt's KV pages, on the engine's thread. If that fails, the engine prefills it locally."""

    def __init__(self, transfer: KvTransfer, remotes: Mapping[int, ReplicaHandle]) -> None:
        self._transfer = transfer
        self._remotes = remotes
        self._router = Router()
        self._peers: PrefillPeers = {}
        self._calls: dict[int, set[asyncio.Future[tuple[Prefix, int]]]] = {peer: set() for peer in remotes}
        self.prefetch = Prefetcher(transfer, self._plan).fetch

    def update_peers(self, peers: PrefillPeers) -> None:
        """Sets the live prefill replicas. Calls to the others are cancelled, or Ray would await a restart."""
        for peer, _ in self._peers.items() - peers.items():
            for call in self._calls[peer]:
                call.cancel()
        for peer, (_, pages) in peers.items() - self._peers.items():
            self._router.join(peer, pages)
        self._peers = peers

    def _plan(self, sequence: Sequence, tokens: list[int], cached: int) -> Fetch | None:
        is_worth_it = self._peers and len(tokens) - cached >= PAGE_TOKENS - 1
        return partial(self._fetch, sequence, tokens, cached // PAGE_TOKENS) if is_worth_it else None

    async def _fetch(self, sequence: Sequence, tokens: list[int], first_page: int) -> None:
        settings = sequence.namespace, sequence.adapter, sequence.priority, sequence.images
        request = Sequence(sequence.tokens[: len(tokens)], len(tokens) - 1, *settings)
        try:
            if response := await self._request_prefill(request, first_page):
                prefix, computed = response
                sequence.computed_tokens += computed
                await self._transfer.admit_when_room(sequence.namespace, prefix)
        except Error as error:
            logger.warning("A prompt is computed where it is decoded, since prefill failed: %s", error)

    async def _request_prefill(self, request: Sequence, first_page: int) -> tuple[Prefix, int] | None:
        hashes = hash_tokens(request.namespace, request.keys)
        peer = self._router.choose(hashes, {peer: len(self._calls[peer]) for peer in self._peers})
        self._router.record(peer, hashes)
        call = asyncio.ensure_future(self._remotes[peer]("prefill", request, first_page))
        self._calls[peer].add(call)
        try:
            await asyncio.wait([call])
            return None if call.cancelled() else call.result()
        finally:
            self._calls[peer].discard(call)
            call.cancel()
