"""The replicas as one `Backend`: the dispatcher's thread, and the door by which other threads reach it."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from itertools import count

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from forkwright.protocol.backend import Listener
from forkwright.protocol.errors import CancelledError, UnreachableError
from forkwright.protocol.events import Stats
from forkwright.protocol.operations import Operation, SessionOptions
from forkwright.server.replicas.connection import total
from forkwright.server.replicas.dispatcher import NONE_UP, Dispatcher, RoutedSession

_CLOSED = "The runtime is closed"


class ReplicaBackend:
    """Waits for every replica's greeting. `dismiss` is called at the end, to stop the replicas."""

    def __init__(self, dispatcher: Dispatcher, dismiss: Callable[[], object] = lambda: None) -> None:
        self.dispatcher = dispatcher
        self._dismiss = dismiss
        self._numbers = count()
        self._door = threading.Lock()
        self._is_closed = False
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        greeted: Future[None] = Future()
        self._thread = threading.Thread(
            target=self._live, args=(greeted,), name="forkwright-replicas", daemon=True
        )
        self._thread.start()
        try:
            greeted.result()
        except BaseException:
            self.close()
            raise
        greetings = [link.greeting for link in dispatcher.decoders]
        self.vocabulary = greetings[0].vocabulary
        self.max_context = min(greeting.max_context for greeting in greetings)

    def open(self, options: SessionOptions, listener: Listener) -> "_Channel":
        session = RoutedSession(next(self._numbers), options, listener)
        with self._door:
            if self._is_closed:
                raise CancelledError(_CLOSED)
            if not any(link.is_up for link in self.dispatcher.decoders):
                raise UnreachableError(NONE_UP)
            self.post(self.dispatcher.begin, session)
        return _Channel(self, session)

    def post(self, work: Callable[..., object], *arguments: object) -> None:
        with suppress(RuntimeError):  # The loop is closed, and has ended every session.
            self._loop.call_soon_threadsafe(work, *arguments)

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
        with self._door:
            self._is_closed = True
        self.post(self._closing.set)
        self._thread.join()
        self._dismiss()

    def _live(self, greeted: Future[None]) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve(greeted))

    async def _serve(self, greeted: Future[None]) -> None:
        keeping = asyncio.create_task(self._keep(greeted))
        await self._closing.wait()
        keeping.cancel()
        self.dispatcher.end_all(CancelledError(_CLOSED))

    async def _keep(self, greeted: Future[None]) -> None:
        try:
            await asyncio.gather(*[link.attach() for link in self.dispatcher.links])
        except Exception as error:
            greeted.set_exception(error)
        else:
            greeted.set_result(None)
            await asyncio.gather(*[link.keep() for link in self.dispatcher.links])


@dataclass(eq=False)
class _Channel:
    _backend: ReplicaBackend
    _session: RoutedSession

    def send(self, operation: Operation) -> None:
        self._backend.post(self._backend.dispatcher.perform, self._session, operation)

    def close(self) -> None:
        self._backend.post(self._backend.dispatcher.close, self._session)
