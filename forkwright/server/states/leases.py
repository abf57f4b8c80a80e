"""The server's side of a lease: a remote client's sessions, which are closed unless it keeps renewing."""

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
from forkwright.server.wire import encode_event

T = TypeVar("T")

MAX_BACKLOG_BYTES = 32 * 2**20
"""The limit on operations that a session has sent since it last had no open request or unpaired offer."""
MAX_UNREAD_EVENTS = 2**18
_MIN_OPERATION_BYTES = 256
"""Even the shortest operation takes this much memory once it is queued."""

_OPTIONS = msgspec.json.Decoder(ops.SessionOptions)
_OPERATION = msgspec.json.Decoder(ops.Operation)


@dataclass(eq=False)
class _LeasedSession:
    """Decodes and validates a remote session's operations, since the engine trusts what it is sent."""

    channel: Channel
    failure: Failure | None = None
    open_requests: set[int] = field(default_factory=set)
    unpaired: dict[int, type] = field(default_factory=dict)
    """By offer id, each `Offer` or `Adopt` whose counterpart has not arrived."""
    backlog_bytes: int = 0

    def send(self, raw: msgspec.Raw) -> None:
        if self.failure:
            return
        try:
            operation = _decode(_OPERATION, raw)
            self._check(operation, len(raw))
        except InputError as error:
            self.failure = Failure.of(error)
            self.channel.close()
        else:
            self.channel.send(operation)

    def _check(self, operation: ops.Operation, size: int) -> None:
        is_busy = self.open_requests or self.unpaired
        self.backlog_bytes = (self.backlog_bytes if is_busy else 0) + max(size, _MIN_OPERATION_BYTES)
        if self.backlog_bytes > MAX_BACKLOG_BYTES:
            raise InputError(f"A program may queue {MAX_BACKLOG_BYTES} bytes of operations before it reads")
        if isinstance(operation, ops.Request):
            if operation.id in self.open_requests:
                raise InputError(f"Request {operation.id} is open already")
            self.open_requests.add(operation.id)
        if isinstance(operation, ops.Offer | ops.Adopt):
            self._pair(operation.id if isinstance(operation, ops.Offer) else operation.offer, type(operation))

    def _pair(self, number: int, kind: type) -> None:
        if number not in self.unpaired:
            self.unpaired[number] = kind
        elif self.unpaired.pop(number) is kind:
            raise InputError(f"Offer {number} is made or adopted twice")


class ServerLease:
    """Runs one client's commands, and queues its sessions' events for it.

    Every method but `_on_event` runs on the server's event loop.
    """

    def __init__(self, backend: Backend, seconds: float) -> None:
        self.name = secrets.token_urlsafe(24)
        self._backend = backend
        self._seconds = seconds
        self._loop = asyncio.get_running_loop()
        self._sessions: dict[int, _LeasedSession] = {}
        self._incoming: deque[tuple[int, Event]] = deque()
        self._wakeup_pending = False
        self._unread: leases.EventBatch = []
        self._changed = asyncio.Event()
        self._expiry: asyncio.TimerHandle | None = None
        self._is_released = False
        self._revoked_reason: str | None = None

    def execute(self, commands: list[leases.Command]) -> None:
        """Runs the commands and renews the lease. An empty list serves as a heartbeat."""
        if self._revoked_reason:
            raise NotFoundError(self._revoked_reason)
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
        """Closes every session. Any later use of the lease fails with `reason`."""
        self._revoked_reason = self._revoked_reason or reason
        if self._expiry:
            self._expiry.cancel()
        for session in self._sessions.values():
            session.channel.close()
        self._sessions.clear()
        self._unread.clear()
        self._changed.set()

    async def events(self) -> AsyncGenerator[bytes, None]:
        """Batches of events, each as one server-sent event. An empty batch serves as a heartbeat."""
        while self._sessions or self._unread or not self._is_released:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._seconds / leases.HEARTBEATS_PER_LEASE):
                    await self._changed.wait()
            self._changed.clear()
            if self._revoked_reason:
                raise UnreachableError(self._revoked_reason)
            batch, self._unread = self._unread, []
            yield encode_event(batch)

    def _open(self, command: leases.Open) -> None:
        number = command.session
        if session := self._sessions.get(number):
            session.failure = Failure.of(InputError(f"Session {number} was opened twice"))
            session.channel.close()
        elif not self._revoked_reason:
            try:
                options = _decode(_OPTIONS, command.options)
                self._sessions[number] = _LeasedSession(
                    self._backend.open(options, partial(self._on_event, number))
                )
            except Error as error:
                self._enqueue(number, Ended(Usage(), Failure.of(error)))

    def _on_event(self, number: int, event: Event) -> None:
        """Called on the engine's thread. It wakes the event loop once for all the events of a step."""
        self._incoming.append((number, event))
        if not self._wakeup_pending:
            self._wakeup_pending = True
            with suppress(RuntimeError):  # The server has stopped.
                self._loop.call_soon_threadsafe(self._drain_incoming)

    def _drain_incoming(self) -> None:
        self._wakeup_pending = False
        while self._incoming:
            number, event = self._incoming.popleft()
            if not (session := self._sessions.get(number)):
                continue
            if isinstance(event, Done | Failed):
                session.open_requests.discard(event.id)
            elif isinstance(event, Ended):
                event = Ended(event.usage, self._sessions.pop(number).failure or event.failure)
            self._enqueue(number, event)

    def _enqueue(self, number: int, event: Event) -> None:
        self._unread.append((number, event))
        self._changed.set()
        if len(self._unread) > MAX_UNREAD_EVENTS:
            self.revoke(
                f"The server has dropped this client's states, with {MAX_UNREAD_EVENTS} events unread"
            )


def _decode(decoder: msgspec.json.Decoder[T], raw: msgspec.Raw) -> T:
    try:
        return decoder.decode(raw)
    except (msgspec.DecodeError, msgspec.ValidationError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"The server cannot read what the program sent: {error!s:.300}") from None
