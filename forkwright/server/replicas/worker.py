"""The process of one replica: an engine that runs the server's sessions, or prefills for other replicas."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from dataclasses import replace
from functools import partial

import msgspec
import torch

from forkwright.protocol import leases
from forkwright.protocol.errors import EngineError, UnreachableError
from forkwright.radix import pages_for
from forkwright.runtime.backend import LocalBackend
from forkwright.runtime.context import EngineContext
from forkwright.runtime.engine.sequence import Sequence
from forkwright.runtime.models import Checkpoint
from forkwright.runtime.models.resources import available_cores
from forkwright.runtime.options import RuntimeOptions
from forkwright.runtime.runners import start_runner
from forkwright.runtime.transfer.pages import KvTransfer, Prefix
from forkwright.server.health import EngineMonitor
from forkwright.server.replicas.messages import PrefillPeers, ReplicaHandle, ReplicaInfo, ReplicaReport
from forkwright.server.replicas.prefetch import RemotePrefill
from forkwright.server.service import Limits
from forkwright.server.states.leases import ServerLease

REPORT_SECONDS = 0.5
"""With no events to send, a replica still reports its stats this often."""


def load_engine(model: str, options: RuntimeOptions, share: float) -> EngineContext:
    """Load a model for a replica that may take only `share` of its machine's cores and memory by default."""
    threads = options.threads or max(int(available_cores() * share / options.ranks), 1)
    torch.set_num_threads(threads)
    runner_factory = partial(start_runner, memory_share=min(share, 1.0))
    return EngineContext(Checkpoint.open(model), replace(options, threads=threads), runner_factory)


class ReplicaWorker:
    """Its methods run on one event loop, which is not the engine's.

    `prefillers` is None unless prefill is disaggregated, and empty on a prefill replica.
    """

    def __init__(self, context: EngineContext, prefillers: Mapping[int, ReplicaHandle] | None = None) -> None:
        self._context = context
        self._transfer = None if prefillers is None else KvTransfer(context)
        self._prefetcher = (
            RemotePrefill(self._transfer, prefillers) if self._transfer and prefillers else None
        )
        self._backend = LocalBackend(context, self._prefetcher.prefetch if self._prefetcher else None)
        self._monitor = EngineMonitor(self._backend, Limits.stall_seconds)
        self._lease: ServerLease | None = None

    async def attach(self) -> ReplicaInfo:
        """Drops the sessions of any earlier lease, which the dispatcher has given up."""
        if self._lease:
            self._lease.revoke("The dispatcher has attached again")
        self._lease = ServerLease(self._backend, leases.DEFAULT_SECONDS)
        self._events = self._lease.events()
        self._next_events = _await_next(self._events)
        context, stats = self._context, self._backend.stats()
        pages = stats.pages_total + pages_for(context.options.host_cache_tokens or 0)
        cached = pages if context.options.prefix_cache else 0
        return ReplicaInfo(self._lease.name, context.vocabulary, context.limit.tokens, cached, stats)

    async def execute(self, lease: str, commands: bytes, peers: PrefillPeers) -> None:
        held = self._held(lease)
        if prefetcher := self._prefetcher:
            self._backend.thread.post(prefetcher.update_peers, peers)
        held.execute(msgspec.json.decode(commands, type=list[leases.Command]))

    async def report(self, lease: str) -> ReplicaReport:
        """Waits a while for events. Asking renews the lease."""
        self._held(lease).execute([])
        await asyncio.wait([self._next_events], timeout=REPORT_SECONDS)
        self._held(lease)
        events = b"[]"
        if self._next_events.done():
            if (latest := self._next_events.result()) is None:
                raise UnreachableError("The replica has dropped the lease")
            events, self._next_events = latest, _await_next(self._events)
        return ReplicaReport(events, self._backend.stats())

    async def prefill(self, sequence: Sequence, first_page: int) -> tuple[Prefix, int]:
        """The sequence's pages from `first_page` on, and how many positions had to be computed for them."""

        async def work() -> tuple[Prefix, int]:
            assert self._transfer
            for prefetch in self._backend.prefetchers:
                await prefetch(sequence)
            await self._transfer.compute(sequence)
            prefix = self._transfer.export(sequence.namespace, sequence.keys, first_page)
            return prefix, sequence.computed_tokens

        if len(sequence.tokens) > self._context.limit.tokens:
            raise self._context.limit.error(f"it has {len(sequence.tokens)} tokens")
        return await asyncio.wrap_future(self._backend.thread.submit(work()))

    def check(self) -> None:
        if (status := self._monitor.status()) != "ok":
            raise EngineError(f"The engine has {status}")

    def close(self) -> None:
        self._backend.close()

    def _held(self, name: str) -> ServerLease:
        if not self._lease or self._lease.name != name:
            raise UnreachableError("The replica has restarted")
        return self._lease


def _await_next(events: AsyncIterator[bytes]) -> asyncio.Task[bytes | None]:
    """The JSON of the lease's next server-sent event, or None once it is revoked."""

    async def take() -> bytes | None:
        try:
            return (await anext(events)).removeprefix(b"data: ")
        except UnreachableError:
            return None

    return asyncio.create_task(take())
