"""The frontend's connection to one replica. It reconnects when the replica restarts."""

import asyncio
import logging
from collections.abc import Iterable
from contextlib import suppress
from typing import Protocol

import msgspec
from msgspec.structs import astuple, replace

from forkwright.protocol import leases
from forkwright.protocol.errors import Error
from forkwright.protocol.events import Event, Stats
from forkwright.server.replicas.messages import PrefillPeers, ReplicaHandle, ReplicaInfo, ReplicaReport

logger = logging.getLogger("forkwright")

TIMEOUT_SECONDS = 20
"""Ray reports a dead process at once. A frozen or unreachable one is marked as failed after this long."""
_RETRY_SECONDS = 0.5
_EVENTS = msgspec.json.Decoder(leases.EventBatch)
_IDLE = dict.fromkeys(("pages_in_use", "pages_cached", "running", "waiting"), 0)
_ZERO_STATS = Stats(pages_total=0, page_copies=0, preemptions=0, steps=0, **_IDLE)


def sum_stats(parts: Iterable[Stats]) -> Stats:
    return Stats(*map(sum, zip(*map(astuple, parts), strict=True)))


class ConnectionListener(Protocol):
    def peers(self) -> PrefillPeers: ...

    def on_connect(self, connection: "ReplicaConnection") -> None: ...

    def on_event(self, session: int, event: Event) -> None: ...

    def on_disconnect(self, connection: "ReplicaConnection") -> None: ...


class ReplicaConnection:
    """Sends commands to a replica, and receives its events.

    Ray does not order calls, so only one call with commands is in flight, and it carries all that are queued.
    A second call long-polls for events.
    """

    info: ReplicaInfo

    def __init__(self, number: int, remote: ReplicaHandle, listener: ConnectionListener) -> None:
        self.number = number
        self.is_up = False
        self.stats = self._stats_before_restart = _ZERO_STATS
        self._remote = remote
        self._listener = listener
        self._commands: list[leases.Command] = []
        self._send_pending = asyncio.Event()

    async def attach(self) -> None:
        self.info = await self._remote("attach")
        self.stats, self.is_up = sum_stats([self._stats_before_restart, self.info.stats]), True
        self._commands.clear()
        self._listener.on_connect(self)

    def send(self, *commands: leases.Command) -> None:
        """Queues commands. Even with none, the replica is sent the current list of prefill replicas."""
        self._commands += commands
        self._send_pending.set()

    async def run(self) -> None:
        """Exchanges commands and events until cancelled, and reconnects after each failure."""
        while True:
            reason = await self._run_until_failure()
            logger.warning("Replica %d is lost: %s", self.number, reason)
            self.is_up, self.stats = False, replace(self.stats, **_IDLE)
            # Counters must not decrease when the replica restarts.
            self._stats_before_restart = replace(self.stats, pages_total=0)
            self._listener.on_disconnect(self)
            while not self.is_up:
                await asyncio.sleep(_RETRY_SECONDS)
                with suppress(Error, TimeoutError):
                    await asyncio.wait_for(self.attach(), TIMEOUT_SECONDS)
            logger.warning("Replica %d is back", self.number)

    async def _run_until_failure(self) -> str:
        """Returns the reason for the failure."""
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._send_loop())
                group.create_task(self._receive_loop())
                group.create_task(self._remote.watch())
        except ExceptionGroup as errors:
            return str(errors.exceptions[0]) or f"it has been silent for {TIMEOUT_SECONDS} s"
        raise AssertionError("The send and receive loops end only by failing")

    async def _send_loop(self) -> None:
        while await self._send_pending.wait():
            self._send_pending.clear()
            commands, self._commands = msgspec.json.encode(self._commands), []
            async with asyncio.timeout(TIMEOUT_SECONDS):
                await self._remote("execute", self.info.lease, commands, self._listener.peers())

    async def _receive_loop(self) -> None:
        while True:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                report: ReplicaReport = await self._remote("report", self.info.lease)
            self.stats = sum_stats([self._stats_before_restart, report.stats])
            for session, event in _EVENTS.decode(report.events):
                self._listener.on_event(session, event)
