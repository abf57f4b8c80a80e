"""The front's tie to one replica, through all of that replica's lives."""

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
from forkwright.server.replicas.messages import Greeting, Peers, Remote, Report

logger = logging.getLogger("forkwright")

SILENCE_SECONDS = 20
"""Ray tells of a dead process at once. One that is frozen or cut off is given up after this long."""
_PAUSE_SECONDS = 0.5
_NEWS = msgspec.json.Decoder(leases.EventBatch)
_IDLE = dict.fromkeys(("pages_in_use", "pages_cached", "running", "waiting"), 0)
_NOTHING = Stats(pages_total=0, page_copies=0, preemptions=0, steps=0, **_IDLE)


def total(parts: Iterable[Stats]) -> Stats:
    return Stats(*map(sum, zip(*map(astuple, parts), strict=True)))


class Front(Protocol):
    def peers(self) -> Peers: ...

    def joined(self, link: "ReplicaConnection") -> None: ...

    def heard(self, session: int, event: Event) -> None: ...

    def lost(self, link: "ReplicaConnection") -> None: ...


class ReplicaConnection:
    """Ray keeps no order between calls, so one call at a time carries all the commands that have gathered.

    Another is always open, and brings the events back.
    """

    greeting: Greeting

    def __init__(self, number: int, remote: Remote, front: Front) -> None:
        self.number = number
        self.is_up = False
        self.stats = self._past = _NOTHING
        self._remote = remote
        self._front = front
        self._commands: list[leases.Command] = []
        self._wanted = asyncio.Event()

    async def attach(self) -> None:
        self.greeting = await self._remote("attach")
        self.stats, self.is_up = total([self._past, self.greeting.stats]), True
        self._commands.clear()
        self._front.joined(self)

    def send(self, *commands: leases.Command) -> None:
        """Even with no commands, the replica is told of its peers."""
        self._commands += commands
        self._wanted.set()

    async def keep(self) -> None:
        while True:
            reason = await self._converse()
            logger.warning("Replica %d is lost: %s", self.number, reason)
            self.is_up, self.stats = False, replace(self.stats, **_IDLE)
            self._past = replace(self.stats, pages_total=0)  # Counters must not fall at a restart.
            self._front.lost(self)
            while not self.is_up:
                await asyncio.sleep(_PAUSE_SECONDS)
                with suppress(Error, TimeoutError):
                    await asyncio.wait_for(self.attach(), SILENCE_SECONDS)
            logger.warning("Replica %d is back", self.number)

    async def _converse(self) -> str:
        """Returns why it ended."""
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._speak())
                group.create_task(self._listen())
                group.create_task(self._remote.watch())
        except ExceptionGroup as errors:
            return str(errors.exceptions[0]) or f"it has been silent for {SILENCE_SECONDS} s"
        raise AssertionError("Speaking and listening end only by failing")

    async def _speak(self) -> None:
        while await self._wanted.wait():
            self._wanted.clear()
            commands, self._commands = msgspec.json.encode(self._commands), []
            async with asyncio.timeout(SILENCE_SECONDS):
                await self._remote("obey", self.greeting.lease, commands, self._front.peers())

    async def _listen(self) -> None:
        while True:
            async with asyncio.timeout(SILENCE_SECONDS):
                report: Report = await self._remote("report", self.greeting.lease)
            self.stats = total([self._past, report.stats])
            for session, event in _NEWS.decode(report.news):
                self._front.heard(session, event)
