"""The client's end of a lease: one thread that speaks, and one that listens."""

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


@dataclass(eq=False)
class RemoteChannel:
    lease: "ClientLease"
    number: int
    listener: Listener
    is_closed: bool = False
    failure: Failure | None = None
    """Why this end closed it, if that was not the program's wish."""

    def send(self, operation: Operation) -> None:
        try:
            command = self.lease.encoded(leases.Send, self.number, operation)
        except InputError as error:
            self.lease.end(self, Failure.of(error))
        else:
            self.lease.outbox.put(command)

    def close(self) -> None:
        self.lease.end(self)


class ClientLease:
    """It lasts while it has a session, so an idle client holds nothing, and outlives a server's restart."""

    def __init__(self, endpoint: Endpoint, max_body_bytes: int) -> None:
        self.outbox = Outbox(max_body_bytes)
        self._endpoint = endpoint
        self._channels: dict[int, RemoteChannel] = {}
        self._numbers = count()
        self._lock = threading.Lock()
        self._is_retired = False
        self._is_broken = False
        self._delivering = threading.Lock()
        self._speaker = threading.Thread(target=self._speak, name="forkwright-lease", daemon=True)

    @property
    def is_over(self) -> bool:
        return not self._speaker.is_alive()

    def open(self, options: SessionOptions, listener: Listener) -> RemoteChannel | None:
        """None if the lease takes no more sessions."""
        channel = RemoteChannel(self, next(self._numbers), listener)
        command = self.encoded(leases.Open, channel.number, options)
        with self._lock:
            if self._is_retired:
                return None
            self._channels[channel.number] = channel
            self.outbox.put(command)
            if self._speaker.ident is None:
                self._speaker.start()
        return channel

    def end(self, channel: RemoteChannel, failure: Failure | None = None) -> None:
        with self._lock:
            if channel.is_closed:
                return
            channel.is_closed, channel.failure = True, failure
            self.outbox.put(msgspec.json.encode(leases.End(channel.number)))
            if all(other.is_closed for other in self._channels.values()):
                self._is_retired = True
                self.outbox.close(msgspec.json.encode(leases.Release()))

    def end_all(self, failure: Failure) -> None:
        """Returns once every session has had its last event."""
        with self._lock:
            channels = list(self._channels.values())
        for channel in channels:
            self.end(channel, failure)
        self._speaker.join()

    def encoded(self, kind: type[leases.Open | leases.Send], session: int, content: object) -> bytes:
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
            raise TooLargeError(f"The server takes no operation as large as {len(command)} bytes")
        return command

    def _speak(self) -> None:
        beat = self._endpoint.seconds / leases.BEATS
        try:
            route, news = self._endpoint.take_lease(self.outbox.take(beat))
            listening = spawn(lambda: self._listen(news))
            while not (self.outbox.is_spent or self._is_broken):
                self._endpoint.post(route, self.outbox.take(beat))
            listening.result()
        except Exception as error:
            self._break(error)

    def _listen(self, news: Iterator[leases.EventBatch]) -> None:
        try:
            for events in news:
                if self._is_broken:
                    return
                for number, event in events:
                    self._deliver(number, event)
            raise UnreachableError("The server ended the lease while programs were running")
        except Exception as error:
            self._break(error)

    def _deliver(self, number: int, event: Event) -> None:
        with self._delivering:
            if not (channel := self._channels.get(number)):
                return
            if isinstance(event, Ended):
                self.end(channel)
                with self._lock:
                    del self._channels[number]
                event = Ended(event.usage, channel.failure or event.failure)
            channel.listener(event)

    def _break(self, error: Exception) -> None:
        """Whatever sessions are left get their last event from here, since the server's will not come."""
        with self._lock:
            self._is_retired = self._is_broken = True
            numbers = list(self._channels)
        for number in numbers:
            self._deliver(number, Ended(Usage(), Failure.of(error)))
