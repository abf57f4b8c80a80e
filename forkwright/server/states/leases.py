"""The server's end of a lease: a client's sessions, kept for as long as it is heard from."""

import asyncio
import secrets
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import msgspec

from forkwright.protocol import leases
from forkwright.protocol import operations as ops
from forkwright.protocol.backend import Backend, Channel
from forkwright.protocol.errors import Error, Failure, InputError, NotFoundError, UnreachableError
from forkwright.protocol.events import Done, Ended, Event, Failed, Usage
from forkwright.server.wire import event

T = TypeVar("T")

MAX_BACKLOG_BYTES = 32 * 2**20
"""Of the operations that one session has sent since it last had nothing to wait for."""
MAX_UNREAD_EVENTS = 2**18
_LEAST_OPERATION_BYTES = 256
"""Even the shortest operation takes this much memory once it is queued."""

_OPTIONS = msgspec.json.Decoder(ops.SessionOptions)
_OPERATION = msgspec.json.Decoder(ops.Operation)


@dataclass(eq=False)
class _Session:
    """Checks what the engine takes on trust from a program in its own process."""

    channel: Channel
    failure: Failure | None = None
    awaited: set[int] = field(default_factory=set)
    unpaired: dict[int, type] = field(default_factory=dict)
    """Each `Offer` or `Adopt` whose other half has yet to come."""
    backlog: int = 0

    def send(self, raw: msgspec.Raw) -> None:
        if self.failure:
            return
        try:
            operation = _decoded(_OPERATION, raw)
            self._check(operation, len(raw))
        except InputError as error:
            self.failure = Failure.of(error)
            self.channel.close()
        else:
            self.channel.send(operation)

    def _check(self, operation: ops.Operation, size: int) -> None:
        is_busy = self.awaited or self.unpaired
        self.backlog = (self.backlog if is_busy else 0) + max(size, _LEAST_OPERATION_BYTES)
        if self.backlog > MAX_BACKLOG_BYTES:
            raise InputError(f"A program may queue {MAX_BACKLOG_BYTES} bytes of operations before it reads")
        if isinstance(operation, ops.Request):
            if operation.id in self.awaited:
                raise InputError(f"Request {operation.id} is open already")
            self.awaited.add(operation.id)
        if isinstance(operation, ops.Offer | ops.Adopt):
            self._pair(operation.id if isinstance(operation, ops.Offer) else operation.offer, type(operation))

    def _pair(self, number: int, kind: type) -> None:
        if number not in self.unpaired:
            self.unpaired[number] = kind
        elif self.unpaired.pop(number) is kind:
            raise InputError(f"Offer {number} is made or adopted twice")


class ServerLease:
    """Everything but `_overhear` runs on the server's loop."""

    def __init__(self, backend: Backend, seconds: float) -> None:
        self.name = secrets.token_urlsafe(24)
        self._backend = backend
        self._seconds = seconds
        self._loop = asyncio.get_running_loop()
        self._sessions: dict[int, _Session] = {}
        self._heard: deque[tuple[int, Event]] = deque()
        self._is_rung = False
        self._unread: leases.EventBatch = []
        self._changed = asyncio.Event()
        self._expiry: asyncio.TimerHandle | None = None
        self._is_released = False
        self._revocation: str | None = None

    def obey(self, commands: list[leases.Command]) -> None:
        """Any list of commands, even an empty one, renews the lease."""
        if self._revocation:
            raise NotFoundError(self._revocation)
        if self._expiry:
            self._expiry.cancel()
        reason = (
            f"The server has dropped this client's states, after {self._seconds:g} s without a word from it"
        )
        self._expiry = self._loop.call_later(self._seconds, self.revoke, reason)
        for command in commands:
            if isinstance(command, leases.Release):
                self._is_released = True
                self._changed.set()
            elif isinstance(command, leases.Open):
                self._open(command)
            # A session may end here while the client is still sending to it.
            elif session := self._sessions.get(command.session):
                if isinstance(command, leases.Send):
                    session.send(command.operation)
                else:
                    session.channel.close()

    def revoke(self, reason: str) -> None:
        self._revocation = self._revocation or reason
        if self._expiry:
            self._expiry.cancel()
        for session in self._sessions.values():
            session.channel.close()
        self._sessions.clear()
        self._unread.clear()
        self._changed.set()

    async def news(self) -> AsyncGenerator[bytes, None]:
        while self._sessions or self._unread or not self._is_released:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._seconds / leases.BEATS):
                    await self._changed.wait()
            self._changed.clear()
            if self._revocation:
                raise UnreachableError(self._revocation)
            news, self._unread = self._unread, []
            yield event(news)

    def _open(self, command: leases.Open) -> None:
        number = command.session
        if session := self._sessions.get(number):
            session.failure = Failure.of(InputError(f"Session {number} was opened twice"))
            session.channel.close()
        elif not self._revocation:
            try:
                options = _decoded(_OPTIONS, command.options)
                self._sessions[number] = _Session(
                    self._backend.open(options, partial(self._overhear, number))
                )
            except Error as error:
                self._tell(number, Ended(Usage(), Failure.of(error)))

    def _overhear(self, number: int, heard: Event) -> None:
        """On the engine's thread. One wake-up serves all the events of a step."""
        self._heard.append((number, heard))
        if not self._is_rung:
            self._is_rung = True
            with suppress(RuntimeError):  # The server has stopped.
                self._loop.call_soon_threadsafe(self._take_heard)

    def _take_heard(self) -> None:
        self._is_rung = False
        while self._heard:
            number, heard = self._heard.popleft()
            if not (session := self._sessions.get(number)):
                continue
            if isinstance(heard, Done | Failed):
                session.awaited.discard(heard.id)
            elif isinstance(heard, Ended):
                heard = Ended(heard.usage, self._sessions.pop(number).failure or heard.failure)
            self._tell(number, heard)

    def _tell(self, number: int, heard: Event) -> None:
        self._unread.append((number, heard))
        self._changed.set()
        if len(self._unread) > MAX_UNREAD_EVENTS:
            self.revoke(
                f"The server has dropped this client's states, with {MAX_UNREAD_EVENTS} events unread"
            )


def _decoded(decoder: msgspec.json.Decoder[T], raw: msgspec.Raw) -> T:
    try:
        return decoder.decode(raw)
    except (msgspec.DecodeError, msgspec.ValidationError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"The server cannot read what the program sent: {error!s:.300}") from None
