"""The engine's thread, and the door through which other threads reach it."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue

from forkwright.protocol.backend import Listener
from forkwright.protocol.errors import CancelledError, EngineError, Error, Failure
from forkwright.protocol.events import Ended, Stats, Usage
from forkwright.protocol.operations import Operation, SessionOptions
from forkwright.runtime.context import EngineContext
from forkwright.runtime.sessions.session import Session


@dataclass(eq=False)
class LocalChannel:
    _backend: "LocalBackend"

    def send(self, operation: Operation) -> None:
        self._backend.post(partial(self._backend.perform, self, operation))

    def close(self) -> None:
        self._backend.post(partial(self._backend.end, self))


class LocalBackend:
    """`open`, `post`, `stats` and `close` are for any thread; the rest runs on the engine's."""

    def __init__(self, context: EngineContext) -> None:
        self.context = context
        self._sessions: dict[LocalChannel, Session] = {}
        self._endings: set[asyncio.Task[None]] = set()
        self._inbox: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._is_rung = False
        self._door = threading.Lock()
        self._refusal: Error | None = None
        self._loop = asyncio.new_event_loop()
        self._serving = self._loop.create_task(context.engine.serve())
        self._thread = threading.Thread(target=self._live, name="forkwright-engine", daemon=True)
        self._thread.start()
        context.breakdown.add_done_callback(lambda _: self.post(self._serving.cancel))

    def open(self, options: SessionOptions, listener: Listener) -> LocalChannel:
        channel = LocalChannel(self)
        with self._door:
            if self._refusal:
                raise Failure.of(self._refusal).error()
            self.post(partial(self._begin, channel, options, listener))
        return channel

    def post(self, work: Callable[[], object]) -> None:
        """One wake-up serves a whole burst of operations, which then join the same step."""
        self._inbox.put(work)
        if not self._is_rung:
            self._is_rung = True
            with suppress(RuntimeError):  # The loop is closed, and has ended every session.
                self._loop.call_soon_threadsafe(self._drain)

    def stats(self) -> Stats:
        """Read without waiting for the step, so the counts may be a moment apart while programs run."""
        return self.context.engine.stats()

    def close(self) -> None:
        self.post(self._serving.cancel)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def perform(self, channel: LocalChannel, operation: Operation) -> None:
        if session := self._sessions.get(channel):
            try:
                session.perform(operation)
            except Error as error:
                self.end(channel, error)

    def end(self, channel: LocalChannel, error: Error | None = None) -> None:
        if session := self._sessions.pop(channel, None):
            ending = self._loop.create_task(session.end(error))
            self._endings.add(ending)
            ending.add_done_callback(self._endings.discard)

    def _begin(self, channel: LocalChannel, options: SessionOptions, listener: Listener) -> None:
        try:
            self._sessions[channel] = Session(self.context, options, listener)
        except Error as error:
            listener(Ended(Usage(), Failure.of(error)))

    def _drain(self) -> None:
        self._is_rung = False
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()
        self.context.engine.wake()

    def _live(self) -> None:
        try:
            self._loop.run_until_complete(self._serve())
        finally:
            self._loop.close()
            self.context.close()

    async def _serve(self) -> None:
        refusal: Error = CancelledError("The runtime is closed")
        try:
            await self._serving
        except asyncio.CancelledError:
            if self.context.breakdown.done():
                refusal = self.context.breakdown.result()
        except Exception as error:
            refusal = EngineError(f"The engine has stopped: {error!r}")
            raise
        finally:
            await self._end_all(refusal)

    async def _end_all(self, refusal: Error) -> None:
        with self._door:
            self._refusal = refusal
        self._drain()
        for channel in list(self._sessions):
            self.end(channel, refusal)
        await asyncio.gather(*self._endings)
