"""A `Backend` whose engine is behind a server."""

import threading

from forkwright.programs.remote.endpoint import Endpoint
from forkwright.programs.remote.lease import ClientLease
from forkwright.protocol.backend import Channel, Listener
from forkwright.protocol.errors import CancelledError, Failure
from forkwright.protocol.events import Stats
from forkwright.protocol.operations import SessionOptions

_CLOSED = Failure.of(CancelledError("The client is closed"))


class RemoteBackend:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._leases: list[ClientLease] = []
        """Only the last takes new sessions. The others are waiting for their final events."""
        self._lock = threading.Lock()
        self._is_closed = False
        try:
            self._max_body_bytes = endpoint.server_info().max_body_bytes
        except BaseException:
            endpoint.close()
            raise

    def open(self, options: SessionOptions, listener: Listener) -> Channel:
        with self._lock:
            self._check_open()
            if self._leases and (channel := self._leases[-1].open(options, listener)):
                return channel
            lease = ClientLease(self._endpoint, self._max_body_bytes)
            channel = lease.open(options, listener)
            self._leases = [*(old for old in self._leases if not old.is_finished), lease]
        assert channel
        return channel

    def stats(self) -> Stats:
        self._check_open()
        return self._endpoint.server_info().stats

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        for lease in self._leases:
            lease.end_all(_CLOSED)
        self._endpoint.close()

    def _check_open(self) -> None:
        if self._is_closed:
            raise _CLOSED.error()
