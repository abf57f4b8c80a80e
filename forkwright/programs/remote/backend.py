"""A `Backend` whose engine is behind a server."""

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from forkwright.programs.remote.endpoint import Endpoint
from forkwright.programs.remote.lease import ClientLease
from forkwright.protocol.backend import Channel, Listener
from forkwright.protocol.errors import CancelledError, Failure
from forkwright.protocol.events import Stats
from forkwright.protocol.operations import SessionOptions

_CLOSED = Failure.of(CancelledError("The client is closed"))


@dataclass
class _ProcessLink:
    """One process's connections and leases. A forked process must leave its parent's alone."""

    endpoint: Endpoint
    leases: list[ClientLease] = field(default_factory=list)
    """Only the last takes new sessions. The others are waiting for their final events."""
    lock: threading.Lock = field(default_factory=threading.Lock)


class RemoteBackend:
    def __init__(self, new_endpoint: Callable[[], Endpoint]) -> None:
        self._new_endpoint = new_endpoint
        self._links: dict[int, _ProcessLink] = {}
        """By process id."""
        self._is_closed = False
        try:
            self._max_body_bytes = self._link().endpoint.server_info().max_body_bytes
        except BaseException:
            self.close()
            raise

    def open(self, options: SessionOptions, listener: Listener) -> Channel:
        link = self._link()
        with link.lock:
            self._check_open()
            if link.leases and (channel := link.leases[-1].open(options, listener)):
                return channel
            lease = ClientLease(link.endpoint, self._max_body_bytes)
            channel = lease.open(options, listener)
            link.leases = [*(old for old in link.leases if not old.is_finished), lease]
        assert channel
        return channel

    def stats(self) -> Stats:
        return self._link().endpoint.server_info().stats

    def close(self) -> None:
        self._is_closed = True
        if link := self._links.get(os.getpid()):
            with link.lock:  # A session that is opening gets its lease first.
                leases = link.leases
            for lease in leases:
                lease.end_all(_CLOSED)
            link.endpoint.close()

    def _link(self) -> _ProcessLink:
        self._check_open()
        process = os.getpid()
        return self._links.get(process) or self._links.setdefault(process, _ProcessLink(self._new_endpoint()))

    def _check_open(self) -> None:
        if self._is_closed:
            raise _CLOSED.error()
