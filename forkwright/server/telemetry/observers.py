"""Observers of a backend's sessions, so that admission control, metrics and spans cover every route."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from forkwright.protocol.backend import Backend, Channel, Listener
from forkwright.protocol.errors import Error, Failure
from forkwright.protocol.events import Ended, Event, Stats, Usage
from forkwright.protocol.operations import Generate, Operation, Select, SessionOptions

ModelCall = Generate | Select


class SessionObserver(Protocol):
    """Callbacks for one session. `on_call` runs on the sender's thread and `on_event` on the backend's."""

    def on_call(self, call: ModelCall) -> None: ...

    def on_event(self, event: Event) -> None: ...


class ObservedBackend:
    """A `Backend` that gives each session an observer from every factory. One may raise to reject it."""

    def __init__(self, backend: Backend, factories: Sequence[Callable[[], SessionObserver]]) -> None:
        self._backend = backend
        self._factories = factories

    def open(self, options: SessionOptions, listener: Listener) -> Channel:
        observers: list[SessionObserver] = []

        def notify(event: Event) -> None:
            for observer in observers:
                observer.on_event(event)
            listener(event)

        try:
            for factory in self._factories:
                observers.append(factory())
            return _ObservedChannel(self._backend.open(options, notify), observers)
        except Error as error:
            for observer in observers:
                observer.on_event(Ended(Usage(), Failure.of(error)))
            raise

    def stats(self) -> Stats:
        return self._backend.stats()

    def close(self) -> None:
        self._backend.close()


@dataclass(eq=False)
class _ObservedChannel:
    _channel: Channel
    _observers: list[SessionObserver]

    def send(self, operation: Operation) -> None:
        if isinstance(operation, ModelCall):
            for observer in self._observers:
                observer.on_call(operation)
        self._channel.send(operation)

    def close(self) -> None:
        self._channel.close()
