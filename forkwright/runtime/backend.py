"""The `Backend` of an engine in this process. It hands every operation to the engine's thread."""

import asyncio
import logging
import secrets
from dataclasses import dataclass
from functools import partial
from itertools import count

from forkwright.protocol.backend import Listener
from forkwright.protocol.errors import Error, Failure
from forkwright.protocol.events import Ended, Event, Stats, Usage
from forkwright.protocol.operations import Operation, SessionOptions
from forkwright.radix import Namespace
from forkwright.runtime.context import EngineContext
from forkwright.runtime.loop_thread import LoopThread
from forkwright.runtime.sessions.context import Prefetch, SessionContext
from forkwright.runtime.sessions.session import Session
from forkwright.runtime.sessions.workers import SessionWorkers
from forkwright.runtime.transfer.disk import DiskTier

logger = logging.getLogger("forkwright")


@dataclass(eq=False)
class LocalChannel:
    _backend: "LocalBackend"

    def send(self, operation: Operation) -> None:
        self._backend.thread.post(self._backend.perform, self, operation)

    def close(self) -> None:
        self._backend.thread.post(self._backend.end, self)


class LocalBackend:
    """`open`, `stats` and `close` may be called from any thread. The rest runs on the engine's."""

    def __init__(self, context: EngineContext, prefetch: Prefetch | None = None) -> None:
        self.context = context
        self._disk = DiskTier(context, context.cache_folder) if context.cache_folder else None
        self.prefetchers = [each for each in (self._disk and self._disk.prefetch, prefetch) if each]
        context.engine.on_computed = self._disk.store if self._disk else None
        self._sessions: dict[LocalChannel, Session] = {}
        self._endings: set[asyncio.Task[None]] = set()
        self._session_numbers = count(1)
        self.thread = LoopThread("forkwright-engine", context.engine.serve, self._shut_down)
        context.runner_failure.add_done_callback(lambda failure: self.thread.stop(failure.result()))

    def open(self, options: SessionOptions, listener: Listener) -> LocalChannel:
        channel = LocalChannel(self)
        self.thread.post_unless_stopped(
            self._begin, channel, options, partial(self._notify, channel, listener)
        )
        return channel

    def stats(self) -> Stats:
        """Read without waiting for the step, so the counts may be a moment apart while programs run."""
        self.thread.check_process()
        return self.context.engine.stats()

    def close(self) -> None:
        self.thread.close()

    def perform(self, channel: LocalChannel, operation: Operation) -> None:
        if session := self._sessions.get(channel):
            try:
                session.perform(operation)
            except BaseException as error:
                self.end(channel, _logged(error).error())

    def end(self, channel: LocalChannel, error: Error | None = None) -> None:
        if session := self._sessions.pop(channel, None):
            ending = asyncio.create_task(session.end(error))
            self.context.engine.runnable.add(ending)
            self._endings.add(ending)
            ending.add_done_callback(self._endings.discard)

    def _begin(self, channel: LocalChannel, options: SessionOptions, listener: Listener) -> None:
        try:
            self._sessions[channel] = Session(self._session_context(options, listener))
        except BaseException as error:  # Whatever it is, the program waits for an answer.
            listener(Ended(Usage(), _logged(error)))

    def _notify(self, channel: LocalChannel, listener: Listener, event: Event) -> None:
        """A listener that raises has lost an event, so its session ends, once the current step is over."""
        try:
            listener(event)
        except BaseException as error:
            self.thread.post(self.end, channel, _logged(error).error())

    def _session_context(self, options: SessionOptions, listener: Listener) -> SessionContext:
        adapter = self.context.adapters.find(options.adapter)
        private = None if self.context.options.prefix_cache else next(self._session_numbers)
        return SessionContext(
            engine=self.context.engine,
            preparer=self.context.preparer,
            embedder=self.context.embedder,
            workers=SessionWorkers(self.context.engine, self.context.workers),
            images=self.context.images,
            saver=self.context.saver,
            prefetchers=self.prefetchers,
            options=options,
            namespace=Namespace(adapter.digest, options.cache_salt, private),
            adapter=adapter.number,
            seed=secrets.randbits(64) if options.defaults.seed is None else options.defaults.seed,
            listener=listener,
        )

    async def _shut_down(self, reason: Error) -> None:
        try:
            for channel in list(self._sessions):
                self.end(channel, reason)
            await asyncio.gather(*self._endings)
        finally:
            if self._disk:
                self._disk.close()
            self.context.close()


def _logged(error: BaseException) -> Failure:
    if not isinstance(error, Error):
        logger.error("A session failed inside the engine", exc_info=error)
    return Failure.of(error)
