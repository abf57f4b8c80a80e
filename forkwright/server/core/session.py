"""An asyncio interface to a backend's sessions."""

import asyncio
from collections.abc import Sequence
from contextlib import closing
from typing import TypeVar

from msgspec.structs import replace

from forkwright.protocol.backend import Backend
from forkwright.protocol.errors import CancelledError
from forkwright.protocol.events import Context, Delta, Done, Ended, Event, Failed, Started
from forkwright.protocol.operations import Describe, Edit, Fork, Operation, Request, SessionOptions

T = TypeVar("T")

Progress = Started | Delta | Done


class AsyncSession:
    """Opens a session, sends it `operations`, and queues its events on the running event loop."""

    def __init__(self, backend: Backend, options: SessionOptions, operations: Sequence[Operation]) -> None:
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()
        self._channel = backend.open(options, self._on_event)
        self.send(*operations)

    def send(self, *operations: Operation) -> None:
        for operation in operations:
            self._channel.send(operation)

    async def next(self) -> Progress:
        """The next event. Raises if any of the session's requests has failed, or the session has ended."""
        event = await self._events.get()
        if isinstance(event, Failed | Ended):
            raise event.failure.error() if event.failure else CancelledError("The session has ended")
        assert isinstance(event, Progress)
        return event

    async def started(self) -> Started:
        """The first event of a streamed model call, when no other request is open."""
        progress = await self.next()
        assert isinstance(progress, Started)
        return progress

    async def outcome(self, kind: type[T]) -> tuple[int, T]:
        """The id and the outcome of the next request to finish."""
        while not isinstance(progress := await self.next(), Done):
            pass
        assert isinstance(progress.outcome, kind)
        return progress.id, progress.outcome

    async def ask(self, request: Request, kind: type[T]) -> T:
        """Sends a request, when no other is open, and waits for its outcome."""
        self.send(request)
        return (await self.outcome(kind))[1]

    def close(self) -> None:
        self._channel.close()

    def _on_event(self, event: Event) -> None:
        self._loop.call_soon_threadsafe(self._events.put_nowait, event)


async def token_ids_of(backend: Backend, prompts: Sequence[Sequence[Edit]]) -> list[list[int]]:
    """Tokenizes each prompt as the engine would, without running the model."""
    operations: list[Operation] = [Fork(0, tuple(range(1, len(prompts))))]
    for state, edits in enumerate(prompts):
        operations += [replace(edit, state=state) for edit in edits]
        operations.append(Describe(state, state, with_tokens=True))
    ids: list[list[int]] = [[] for _ in prompts]
    with closing(AsyncSession(backend, SessionOptions(), operations)) as session:
        for _ in prompts:
            index, context = await session.outcome(Context)
            ids[index] = context.token_ids
    return ids
