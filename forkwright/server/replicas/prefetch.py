"""Disaggregated prefill: a decode replica has a prefill replica compute a prompt and send its KV pages."""

import asyncio
import logging
from collections.abc import Hashable, Mapping
from contextlib import suppress

from forkwright.protocol.errors import Error
from forkwright.protocol.step import PAGE_TOKENS
from forkwright.runtime.engine.sequence import Sequence
from forkwright.runtime.kv_transfer import KvTransfer, Prefix
from forkwright.server.replicas.messages import PrefillPeers, ReplicaHandle
from forkwright.server.replicas.routing import Router, hash_tokens

logger = logging.getLogger("forkwright")

_ADMIT_TIMEOUT_SECONDS = 10
"""How long received pages wait for room in the pool. After that, the sequence is scheduled without them."""
_POLL_SECONDS = 0.02


class Prefetcher:
    """Fetches a prompt's KV pages, on the engine's thread. If that fails, the engine prefills it locally."""

    def __init__(self, transfer: KvTransfer, remotes: Mapping[int, ReplicaHandle]) -> None:
        self._transfer = transfer
        self._remotes = remotes
        self._router = Router()
        self._peers: PrefillPeers = {}
        self._calls: dict[int, set[asyncio.Future[tuple[Prefix, int]]]] = {peer: set() for peer in remotes}
        self._in_flight: dict[Hashable, asyncio.Event] = {}

    def update_peers(self, peers: PrefillPeers) -> None:
        """Sets the live prefill replicas. Calls to the others are cancelled, or Ray would await a restart."""
        for peer, _ in self._peers.items() - peers.items():
            for call in self._calls[peer]:
                call.cancel()
        for peer, (_, pages) in peers.items() - self._peers.items():
            self._router.join(peer, pages)
        self._peers = peers

    async def fetch(self, sequence: Sequence) -> None:
        tokens = sequence.tokens[: sequence.wanted_from]
        while self._peers:
            cached = self._transfer.held(sequence.namespace, tokens)
            if len(tokens) - cached < PAGE_TOKENS - 1:
                return
            # Forks arrive together, and wait for one of them to fetch what they share.
            key = sequence.namespace, cached, hash(tuple(tokens[: cached + PAGE_TOKENS]))
            if key in self._in_flight:
                await self._in_flight[key].wait()
                continue
            self._in_flight[key] = asyncio.Event()
            try:
                await self._fetch(sequence, tokens, cached // PAGE_TOKENS)
            except Error as error:
                logger.warning("A prompt is computed where it is decoded, since prefill failed: %s", error)
            finally:
                self._in_flight.pop(key).set()
            return

    async def _fetch(self, sequence: Sequence, tokens: list[int], first_page: int) -> None:
        request = Sequence(tokens, len(tokens) - 1, sequence.namespace, sequence.adapter, sequence.priority)
        if not (response := await self._request_prefill(request, first_page)):
            return
        prefix, computed = response
        sequence.computed_tokens += computed
        with suppress(TimeoutError):
            async with asyncio.timeout(_ADMIT_TIMEOUT_SECONDS):
                while not self._transfer.admit(sequence.namespace, prefix):
                    await asyncio.sleep(_POLL_SECONDS)

    async def _request_prefill(self, request: Sequence, first_page: int) -> tuple[Prefix, int] | None:
        hashes = hash_tokens(request.namespace, request.tokens)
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
