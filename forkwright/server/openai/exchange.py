"""A session as the HTTP loop sees it."""

import asyncio
from collections.abc import Sequence
from contextlib import closing

from forkwright.protocol.backend import Backend
from forkwright.protocol.errors import CancelledError
from forkwright.protocol.events import Context, Delta, Done, Ended, Event, Failed, Started
from forkwright.protocol.operations import Describe, Edit, Operation, SessionOptions

Progress = Started | Delta | Done


class Exchange:
    def __init__(self, backend: Backend, options: SessionOptions, operations: Sequence[Operation]) -> None:
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()
        self._channel = backend.open(options, self._hear)
        for operation in operations:
            self._channel.send(operation)

    async def next(self) -> Progress:
        """Any request's failure is the whole exchange's."""
        event = await self._events.get()
        if isinstance(event, Failed | Ended):
            raise event.failure.error() if event.failure else CancelledError("The session has ended")
        return event

    def close(self) -> None:
        self._channel.close()

    def _hear(self, event: Event) -> None:
        self._loop.call_soon_threadsafe(self._events.put_nowait, event)


async def token_ids_of(backend: Backend, edits: Sequence[Edit]) -> list[int]:
    with closing(Exchange(backend, SessionOptions(), [*edits, Describe(0, 0, with_tokens=True)])) as exchange:
        done = await exchange.next()
    assert isinstance(done, Done)
    assert isinstance(done.outcome, Context)
    return done.outcome.token_ids
