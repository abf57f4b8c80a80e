"""Places each session, with all of its branches, on one replica. Everything here runs on one event loop."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec

from forkwright.protocol import leases
from forkwright.protocol.backend import Listener
from forkwright.protocol.errors import Error, Failure, InputError, UnreachableError
from forkwright.protocol.events import Done, Ended, Event, Failed, Started, Usage
from forkwright.protocol.operations import Edit, Operation, Request, SessionOptions
from forkwright.server.replicas.connection import ReplicaConnection
from forkwright.server.replicas.messages import PrefillPeers, ReplicaHandle
from forkwright.server.replicas.routing import Router, hash_edits
from forkwright.server.telemetry.observers import ModelCall

NO_REPLICA_UP = "No replica is up just now: try again shortly"
_MAX_PLACEMENTS = 2
"""A session is retried only once, so that one which crashes its replica cannot crash them all."""
_MAX_REPLAY_BYTES = 2**23
"""A session whose commands exceed this is placed without waiting for a request, and cannot be retried."""
_COMMAND_OVERHEAD_BYTES = 256


@dataclass(eq=False)
class RoutedSession:
    number: int
    options: SessionOptions
    listener: Listener
    connection: ReplicaConnection | None = None
    placements: int = 0
    replay_log: list[leases.Command] | None = field(default_factory=list)
    """Every command so far, for a retry on another replica. None once the session has had output."""
    prompt: list[Edit] | None = field(default_factory=list)
    """The edits so far, to route by. None after the first model call."""
    hashes: list[int] = field(default_factory=list)
    sent_bytes: int = 0
    started: set[int] = field(default_factory=set)
    """Open requests whose `Started` event was forwarded, so that a retry's duplicate can be dropped."""
    is_closed: bool = False
    failure: Failure | None = None


class Dispatcher:
    def __init__(
        self, decoders: Sequence[ReplicaHandle], prefillers: Sequence[ReplicaHandle], router: Router
    ) -> None:
        self.connections = [
            ReplicaConnection(number, remote, self) for number, remote in enumerate([*decoders, *prefillers])
        ]
        self.decoders, self._prefillers = self.connections[: len(decoders)], self.connections[len(decoders) :]
        self.placed = dict.fromkeys(range(len(decoders)), 0)
        """How many sessions have called the model on each replica."""
        self._router = router
        self._sessions: dict[int, RoutedSession] = {}
        self._loads = Counter[int]()

    def open(self, session: RoutedSession) -> None:
        self._sessions[session.number] = session
        self._send_command(session, leases.Open, session.options)

    def send(self, session: RoutedSession, operation: Operation) -> None:
        """Sends or buffers an operation. A session is placed at its first request, by its prompt so far."""
        if session.is_closed or not self._send_command(session, leases.Send, operation):
            return
        is_too_long = session.sent_bytes > _MAX_REPLAY_BYTES
        if session.prompt is not None:
            if isinstance(operation, ModelCall) or is_too_long:
                self._route(session, session.prompt, is_final=True)
            elif isinstance(operation, Edit):
                session.prompt.append(operation)
            elif isinstance(operation, Request) and not session.connection:
                self._route(session, session.prompt, is_final=False)
        if is_too_long:
            session.replay_log = None

    def close(self, session: RoutedSession, error: Error | None = None) -> None:
        if session.is_closed:
            return
        session.is_closed, session.failure = True, Failure.of(error) if error else None
        if session.connection:
            session.connection.send(leases.End(session.number))
        else:
            self._end(session, Ended(Usage()))

    def end_all(self, error: Error) -> None:
        for session in list(self._sessions.values()):
            self._end(session, Ended(Usage(), None if session.is_closed else Failure.of(error)))

    def peers(self) -> PrefillPeers:
        up = (connection for connection in self._prefillers if connection.is_up)
        return {connection.number: (connection.info.lease, connection.info.cache_pages) for connection in up}

    def on_connect(self, connection: ReplicaConnection) -> None:
        if connection in self.decoders:
            self._router.join(connection.number, connection.info.cache_pages)
        else:
            self._broadcast_peers()

    def on_event(self, number: int, event: Event) -> None:
        if not (session := self._sessions.get(number)):
            return
        if isinstance(event, Ended):
            self._end(session, event)
            return
        if not isinstance(event, Started):
            session.replay_log = None
        elif event.id in session.started:
            return
        else:
            session.started.add(event.id)
        if isinstance(event, Done | Failed):
            session.started.discard(event.id)
        session.listener(event)

    def on_disconnect(self, connection: ReplicaConnection) -> None:
        if connection in self._prefillers:
            self._broadcast_peers()
        failure = Failure.of(UnreachableError("The replica that ran this request was lost: try it again"))
        for session in [session for session in self._sessions.values() if session.connection is connection]:
            if session.replay_log and session.placements < _MAX_PLACEMENTS and not session.is_closed:
                self._unassign(session)
                self._place(session)
            else:
                self._end(session, Ended(Usage(), None if session.is_closed else failure))

    def _send_command(
        self, session: RoutedSession, kind: type[leases.Open | leases.Send], content: object
    ) -> bool:
        try:
            raw = msgspec.Raw(msgspec.json.encode(content, enc_hook=str.__str__))
        except (TypeError, ValueError, OverflowError, RecursionError) as error:
            self.close(session, InputError(f"Cannot send {type(content).__name__} to a replica: {error}"))
            return False
        command = kind(session.number, raw)
        session.sent_bytes += _COMMAND_OVERHEAD_BYTES + len(raw)
        if session.replay_log is not None:
            session.replay_log.append(command)
        if session.connection:
            session.connection.send(command)
        return True

    def _route(self, session: RoutedSession, prompt: list[Edit], is_final: bool) -> None:
        session.hashes = hash_edits(session.options, prompt)
        session.prompt = None if is_final else prompt
        if session.connection:
            self._record(session, session.connection)
        else:
            self._place(session)

    def _place(self, session: RoutedSession) -> None:
        loads = {
            connection.number: self._loads[connection.number]
            for connection in self.decoders
            if connection.is_up
        }
        if not loads:
            self.close(session, UnreachableError(NO_REPLICA_UP))
            return
        connection = session.connection = self.connections[self._router.choose(session.hashes, loads)]
        session.placements += 1
        self._loads[connection.number] += 1
        self._record(session, connection)
        connection.send(*session.replay_log or ())

    def _record(self, session: RoutedSession, connection: ReplicaConnection) -> None:
        """Tells the router what is now cached. Until a session calls the model, it has cached nothing."""
        if session.prompt is None:
            self._router.record(connection.number, session.hashes)
            self.placed[connection.number] += 1

    def _unassign(self, session: RoutedSession) -> None:
        if session.connection:
            self._loads[session.connection.number] -= 1
            session.connection = None

    def _end(self, session: RoutedSession, ended: Ended) -> None:
        session.is_closed = True
        self._unassign(session)
        del self._sessions[session.number]
        session.listener(Ended(ended.usage, session.failure or ended.failure))

    def _broadcast_peers(self) -> None:
        for connection in self.decoders:
            connection.send()
