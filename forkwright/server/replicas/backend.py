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
from forkwright.server.replicas.connection import sum_stats
from forkwright.server.replicas.dispatcher import NO_REPLICA_UP, Dispatcher, RoutedSession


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
        infos = [connection.info for connection in dispatcher.decoders]
        self.vocabulary = infos[0].vocabulary
        self.max_context = min(info.max_context for info in infos)

    def open(self, options: SessionOptions, listener: Listener) -> "_Channel":
        session = RoutedSession(next(self._numbers), options, listener)
        self.thread.raise_if_stopped()
        if not any(connection.is_up for connection in self.dispatcher.decoders):
            raise UnreachableError(NO_REPLICA_UP)
        self.thread.post_unless_stopped(self.dispatcher.open, session)
        return _Channel(self, session)

    def stats(self) -> Stats:
        """Sums over the replicas, as they last reported."""
        return sum_stats(connection.stats for connection in self.dispatcher.connections)

    def collect(self) -> Iterator[Metric]:
        up = GaugeMetricFamily("forkwright_replica_up", "Whether the replica answers.", labels=["replica"])
        for connection in self.dispatcher.connections:
            up.add_metric([str(connection.number)], connection.is_up)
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
            await asyncio.gather(*[connection.attach() for connection in self.dispatcher.connections])
        except Exception as error:
            self._attached.set_exception(error)
        else:
            self._attached.set_result(None)
            await asyncio.gather(*[connection.run() for connection in self.dispatcher.connections])

    async def _shut_down(self, reason: Error) -> None:
        self.dispatcher.end_all(reason)


@dataclass(eq=False)
class _Channel:
    _backend: ReplicaBackend
    _session: RoutedSession

    def send(self, operation: Operation) -> None:
        self._backend.thread.post(self._backend.dispatcher.send, self._session, operation)

    def close(self) -> None:
        self._backend.thread.post(self._backend.dispatcher.close, self._session)
