"""A `Backend` whose sessions are overheard, so that limits, metrics and spans cover every route alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from forkwright.protocol.backend import Backend, Channel, Listener
from forkwright.protocol.errors import Error, Failure
from forkwright.protocol.events import Ended, Event, Stats, Usage
from forkwright.protocol.operations import Generate, Operation, Select, SessionOptions

ModelCall = Generate | Select


class SessionObserver(Protocol):
    """Follows one session. `asked` runs on the sender's thread and `heard` on the back end's."""

    def asked(self, call: ModelCall) -> None: ...

    def heard(self, event: Event) -> None: ...


class ObservedBackend:
    """Each of `makers` gives a tap for each new session, and may refuse the session by raising."""

    def __init__(self, backend: Backend, makers: Sequence[Callable[[], SessionObserver]]) -> None:
        self._backend = backend
        self._makers = makers

    def open(self, options: SessionOptions, listener: Listener) -> Channel:
        taps: list[SessionObserver] = []

        def hear(event: Event) -> None:
            for tap in taps:
                tap.heard(event)
            listener(event)

        try:
            for make in self._makers:
                taps.append(make())
            return _ObservedChannel(self._backend.open(options, hear), taps)
        except Error as error:
            for tap in taps:
                tap.heard(Ended(Usage(), Failure.of(error)))
            raise

    def stats(self) -> Stats:
        return self._backend.stats()

    def close(self) -> None:
        self._backend.close()


@dataclass(eq=False)
class _ObservedChannel:
    _channel: Channel
    _taps: list[SessionObserver]

    def send(self, operation: Operation) -> None:
        if isinstance(operation, ModelCall):
            for tap in self._taps:
                tap.asked(operation)
        self._channel.send(operation)

    def close(self) -> None:
        self._channel.close()
