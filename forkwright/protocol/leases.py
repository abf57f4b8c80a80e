"""The protocol that carries sessions over HTTP.

A client holds all of its sessions under one lease, so it needs two connections however many programs it runs:
one to post lists of commands, in order, and one to receive the events.
"""

import msgspec

from forkwright.protocol.events import Event, Stats

VERSION = 1
ROUTE = "/v1/states"

DEFAULT_SECONDS = 30.0
MIN_SECONDS = 0.5
MAX_SECONDS = 3600.0
HEARTBEATS_PER_LEASE = 4
"""The number of heartbeats that an idle side sends in each lease period."""


class ServerInfo(msgspec.Struct, frozen=True):
    """The server's protocol version, limits and statistics, which a client fetches before taking a lease."""

    version: int
    max_body_bytes: int
    stats: Stats


class _Command(msgspec.Struct, frozen=True, tag=str.lower, forbid_unknown_fields=True):
    pass


class Open(_Command, frozen=True):
    session: int
    options: msgspec.Raw
    """Encoded `SessionOptions`. Like operations they are decoded separately, so an error ends one session."""


class Send(_Command, frozen=True):
    session: int
    operation: msgspec.Raw


class End(_Command, frozen=True):
    session: int


class Release(_Command, frozen=True):
    """Declares that no more sessions will be opened. The lease ends when its last session does."""


Command = Open | Send | End | Release

EventBatch = list[tuple[int, Event]]
"""One server-sent event: events, each with its session's number."""
