"""The replicas as one `Backend`: it hands every operation to the dispatcher's thread."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import count

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from forkwright.protocol.backend import Listener
from forkwright.protocol.errors import Error, UnreachableError
from forkwright.protocol.events import Stats
from forkwright.protocol.operations import Operation, SessionOptions
from forkwright.runtime.loop_thread import LoopThread
from forkwright.server.replicas.connection import total
from forkwright.server.replicas.dispatcher import NONE_UP, Dispatcher, RoutedSession


class ReplicaBackend:
    """Creating one waits until every replica has attached. `close` calls `stop_replicas`."""

    def __init__(self, dispatcher: Dispatcher, stop_replicas: Callable[[], object] = lambda: None) -> None:
        self.dispatcher = dispatcher
        self._stop_replicas = stop_replicas
        self._numbers = count()
        self._attached: Future[None] = Future()
        self.thread = LoopThread("forkwright-replicas", self._serve, self._shut_down)
        try:
            self._attached.result()
        except BaseException:
            self.close()
            raise
        greetings = [link.greeting for link in dispatcher.decoders]
        self.vocabulary = greetings[0].vocabulary
        self.max_context = min(greeting.max_context for greeting in greetings)

    def open(self, options: SessionOptions, listener: Listener) -> "_Channel":
        session = RoutedSession(next(self._numbers), options, listener)
        self.thread.raise_if_stopped()
        if not any(link.is_up for link in self.dispatcher.decoders):
            raise UnreachableError(NONE_UP)
        self.thread.post_unless_stopped(self.dispatcher.begin, session)
        return _Channel(self, session)

    def stats(self) -> Stats:
        """Sums over the replicas, as they last reported."""
        return total(link.stats for link in self.dispatcher.links)

    def collect(self) -> Iterator[Metric]:
        up = GaugeMetricFamily("forkwright_replica_up", "Whether the replica answers.", labels=["replica"])
        for link in self.dispatcher.links:
            up.add_metric([str(link.number)], link.is_up)
        placed = CounterMetricFamily(
            "forkwright_replica_requests", "Requests and programs sent to the replica.", labels=["replica"]
        )
        for number, sessions in self.dispatcher.placed.items():
            placed.add_metric([str(number)], sessions)
        yield from (up, placed)

    def close(self) -> None:
        self.thread.close()
        self._stop_replicas()

    async def _serve(self) -> None:
        try:
            await asyncio.gather(*[link.attach() for link in self.dispatcher.links])
        except Exception as error:
            self._attached.set_exception(error)
        else:
            self._attached.set_result(None)
            await asyncio.gather(*[link.keep() for link in self.dispatcher.links])

    async def _shut_down(self, reason: Error) -> None:
        self.dispatcher.end_all(reason)


@dataclass(eq=False)
class _Channel:
    _backend: ReplicaBackend
    _session: RoutedSession

    def send(self, operation: Operation) -> None:
        self._backend.thread.post(self._backend.dispatcher.perform, self._session, operation)

    def close(self) -> None:
        self._backend.thread.post(self._backend.dispatcher.close, self._session)
