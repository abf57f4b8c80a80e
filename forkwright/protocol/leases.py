"""Sessions across HTTP.

A client holds all of its sessions under one lease, so it needs two connections however many programs it
runs: one on which it posts lists of commands, in order, and one on which it hears every event.
"""

import msgspec

from forkwright.protocol.events import Event, Stats

VERSION = 1
ROUTE = "/v1/states"

DEFAULT_SECONDS = 30.0
LEAST_SECONDS = 0.5
MOST_SECONDS = 3600.0
BEATS = 4
"""How many times in a lease's term each side speaks, if it has nothing to say."""


class ServerInfo(msgspec.Struct, frozen=True):
    """What a client learns before it takes a lease."""

    version: int
    max_body_bytes: int
    stats: Stats


class _Command(msgspec.Struct, frozen=True, tag=str.lower, forbid_unknown_fields=True):
    pass


class Open(_Command, frozen=True):
    session: int
    options: msgspec.Raw
    """`SessionOptions`. Like an operation, they are decoded apart, so a fault ends only their session."""


class Send(_Command, frozen=True):
    session: int
    operation: msgspec.Raw


class End(_Command, frozen=True):
    session: int


class Release(_Command, frozen=True):
    """No more sessions will be opened: the lease is over once the last has ended."""


Command = Open | Send | End | Release

EventBatch = list[tuple[int, Event]]
"""One server-sent event: events, each with its session's number."""
