"""The client's end of a lease: one thread posts commands, and another receives events."""

import logging
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

import msgspec

from forkwright.programs.remote.endpoint import Endpoint
from forkwright.programs.remote.outbox import Outbox
from forkwright.programs.session.threads import spawn
from forkwright.protocol import leases
from forkwright.protocol.backend import Listener
from forkwright.protocol.errors import (
    ContextLengthError,
    Failure,
    InputError,
    TooLargeError,
    UnreachableError,
)
from forkwright.protocol.events import Ended, Event, Usage
from forkwright.protocol.operations import Append, Operation, SessionOptions

logger = logging.getLogger("forkwright")


@dataclass(eq=False)
class RemoteChannel:
    lease: "ClientLease"
    number: int
    listener: Listener
    is_closed: bool = False
    failure: Failure | None = None
    """The error for which the client closed the session, if the program did not close it."""

    def send(self, operation: Operation) -> None:
        try:
            command = self.lease.encode(leases.Send, self.number, operation)
        except InputError as error:
            self.lease.end(self, Failure.of(error))
        else:
            self.lease.outbox.put(command)

    def close(self) -> None:
        self.lease.end(self)


class ClientLease:
    """Carries a client's sessions, and ends with the last of them.

    So an idle client holds nothing on the server, and is not affected by a server restart.
    """

    def __init__(self, endpoint: Endpoint, max_body_bytes: int) -> None:
        self.outbox = Outbox(max_body_bytes)
        self._endpoint = endpoint
        self._channels: dict[int, RemoteChannel] = {}
        self._numbers = count()
        self._lock = threading.Lock()
        self._is_closing = False
        self._has_failed = False
        self._delivery_lock = threading.Lock()
        self._sender = threading.Thread(target=self._send_loop, name="forkwright-lease", daemon=True)

    @property
    def is_finished(self) -> bool:
        return not self._sender.is_alive()

    def open(self, options: SessionOptions, listener: Listener) -> RemoteChannel | None:
        """Open a session, or return None if the lease is closing."""
        channel = RemoteChannel(self, next(self._numbers), listener)
        command = self.encode(leases.Open, channel.number, options)
        with self._lock:
            if self._is_closing:
                return None
            self._channels[channel.number] = channel
            self.outbox.put(command)
            if self._sender.ident is None:
                self._sender.start()
        return channel

    def end(self, channel: RemoteChannel, failure: Failure | None = None) -> None:
        with self._lock:
            if channel.is_closed:
                return
            channel.is_closed, channel.failure = True, failure
            self.outbox.put(msgspec.json.encode(leases.End(channel.number)))
            if all(other.is_closed for other in self._channels.values()):
                self._is_closing = True
                self.outbox.close(msgspec.json.encode(leases.Release()))

    def end_all(self, failure: Failure) -> None:
        """End every session, and wait until each has received its `Ended` event."""
        with self._lock:
            channels = list(self._channels.values())
        for channel in channels:
            self.end(channel, failure)
        self._sender.join()

    def encode(self, kind: type[leases.Open | leases.Send], session: int, content: object) -> bytes:
        try:
            raw = msgspec.Raw(msgspec.json.encode(content, enc_hook=str.__str__))
        except UnicodeEncodeError:
            raise InputError("The text has a lone surrogate, which is not a character") from None
        except (TypeError, ValueError, OverflowError, RecursionError) as error:
            raise InputError(f"Cannot send {type(content).__name__} to the server: {error}") from None
        if not self.outbox.fits(command := msgspec.json.encode(kind(session, raw))):
            if isinstance(content, Append):
                raise ContextLengthError(
                    f"The server takes no text as long as {len(content.text)} characters"
                )
            raise TooLargeError(
                f"The server takes no operation as large as {len(command)} bytes: raise its --max-body-bytes"
            )
        return command

    def _send_loop(self) -> None:
        heartbeat_seconds = self._endpoint.seconds / leases.HEARTBEATS_PER_LEASE
        try:
            route, batches = self._endpoint.take_lease(self.outbox.take(heartbeat_seconds))
            receiving = spawn(lambda: self._receive_loop(batches))
            while not (self.outbox.is_drained or self._has_failed):
                self._endpoint.post(route, self.outbox.take(heartbeat_seconds))
            receiving.result()
        except BaseException as error:
            self._fail(error)

    def _receive_loop(self, batches: Iterator[leases.EventBatch]) -> None:
        try:
            for events in batches:
                if self._has_failed:
                    return
                for number, event in events:
                    self._deliver(number, event)
            raise UnreachableError("The server ended the lease while programs were running")
        except BaseException as error:
            self._fail(error)

    def _deliver(self, number: int, event: Event) -> None:
        with self._delivery_lock:
            if not (channel := self._channels.get(number)):
                return
            if isinstance(event, Ended):
                self.end(channel)
                with self._lock:
                    del self._channels[number]
                event = Ended(event.usage, channel.failure or event.failure)
            try:
                channel.listener(event)
            except BaseException as error:  # The lease's other sessions go on.
                logger.exception("A session's listener failed")
                self.end(channel, Failure.of(error))

    def _fail(self, error: BaseException) -> None:
        """End the remaining sessions with `error`, since no `Ended` event will come from the server."""
        with self._lock:
            self._is_closing = self._has_failed = True
            numbers = list(self._channels)
        for number in numbers:
            self._deliver(number, Ended(Usage(), Failure.of(error)))
