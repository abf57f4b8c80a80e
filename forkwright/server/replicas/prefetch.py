"""A decoding replica's way round its prompts: a prefill replica computes them, and sends the pages."""

import asyncio
import logging
from collections.abc import Hashable, Mapping
from contextlib import suppress

from forkwright.protocol.errors import Error
from forkwright.protocol.step import PAGE_TOKENS
from forkwright.runtime.engine.sequence import Sequence
from forkwright.runtime.kv_transfer import KvTransfer, Prefix
from forkwright.server.replicas.messages import Peers, Remote
from forkwright.server.replicas.routing import Router, trail_of_tokens

logger = logging.getLogger("forkwright")

_ROOM_SECONDS = 10
"""How long pages wait for room in the pool. Then their sequence joins the queue, where it cannot starve."""
_GLANCE_SECONDS = 0.02


class Prefetcher:
    """It lives on the engine's thread. Whatever it fails to fetch, the engine computes as it always would."""

    def __init__(self, transfer: KvTransfer, remotes: Mapping[int, Remote]) -> None:
        self._transfer = transfer
        self._remotes = remotes
        self._router = Router()
        self._peers: Peers = {}
        self._calls: dict[int, set[asyncio.Future[tuple[Prefix, int]]]] = {peer: set() for peer in remotes}
        self._under_way: dict[Hashable, asyncio.Event] = {}

    def meet(self, peers: Peers) -> None:
        """Ray would hold a call to a dead replica until it was back, so those calls are given up."""
        for peer, _ in self._peers.items() - peers.items():
            for call in self._calls[peer]:
                call.cancel()
        for peer, (_, pages) in peers.items() - self._peers.items():
            self._router.join(peer, pages)
        self._peers = peers

    async def fetch(self, sequence: Sequence) -> None:
        tokens = sequence.tokens[: sequence.wanted_from]
        while self._peers:
            held = self._transfer.held(sequence.namespace, tokens)
            if len(tokens) - held < PAGE_TOKENS - 1:
                return
            # Forks arrive together, and wait for one of them to fetch what they share.
            key = sequence.namespace, held, hash(tuple(tokens[: held + PAGE_TOKENS]))
            if key in self._under_way:
                await self._under_way[key].wait()
                continue
            self._under_way[key] = asyncio.Event()
            try:
                await self._fetch(sequence, tokens, held // PAGE_TOKENS)
            except Error as error:
                logger.warning("A prompt is computed where it is decoded, since prefill failed: %s", error)
            finally:
                self._under_way.pop(key).set()
            return

    async def _fetch(self, sequence: Sequence, tokens: list[int], first_page: int) -> None:
        order = Sequence(tokens, len(tokens) - 1, sequence.namespace, sequence.adapter, sequence.priority)
        if not (answer := await self._ask(order, first_page)):
            return
        prefix, computed = answer
        sequence.computed_tokens += computed
        with suppress(TimeoutError):
            async with asyncio.timeout(_ROOM_SECONDS):
                while not self._transfer.admit(sequence.namespace, prefix):
                    await asyncio.sleep(_GLANCE_SECONDS)

    async def _ask(self, order: Sequence, first_page: int) -> tuple[Prefix, int] | None:
        trail = trail_of_tokens(order.namespace, order.tokens)
        peer = self._router.choose(trail, {peer: len(self._calls[peer]) for peer in self._peers})
        self._router.record(peer, trail)
        call = asyncio.ensure_future(self._remotes[peer]("prefill", order, first_page))
        self._calls[peer].add(call)
        try:
            await asyncio.wait([call])
            return None if call.cancelled() else call.result()
        finally:
            self._calls[peer].discard(call)
            call.cancel()
