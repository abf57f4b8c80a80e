"""The ways to run a program, on any back end."""

from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterable
from typing import Any, Self, TypeVar, Unpack

from forkwright.programs.results import Event, Result
from forkwright.programs.running import streaming
from forkwright.programs.running.execution import Execution, StateContext
from forkwright.programs.running.mapping import MapRunner
from forkwright.programs.session.settings import RunArguments, RunSettings
from forkwright.programs.session.threads import in_thread
from forkwright.programs.state import Call
from forkwright.protocol.backend import Backend
from forkwright.protocol.errors import InputError
from forkwright.protocol.events import Stats

T = TypeVar("T")


class Client:
    """Safe to share between threads. Programs that run at the same time share steps and pages."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await in_thread(self.close)

    def run(self, call: Call[T], **arguments: Unpack[RunArguments]) -> Result[T]:
        """Run a program to its end. However it ends, its pages are free on return."""
        return Execution(self._backend, call, RunSettings.of(arguments)).run()

    async def arun(self, call: Call[T], **arguments: Unpack[RunArguments]) -> Result[T]:
        return await Execution(self._backend, call, RunSettings.of(arguments)).arun()

    def stream(self, call: Call[Any], **arguments: Unpack[RunArguments]) -> Generator[Event, None, None]:
        """Yield events as the program runs, and its `Result` last. Closing the stream cancels the program."""
        return streaming.stream(self._backend, call, RunSettings.of(arguments, stream=True))

    def astream(self, call: Call[Any], **arguments: Unpack[RunArguments]) -> AsyncGenerator[Event, None]:
        return streaming.astream(self._backend, call, RunSettings.of(arguments, stream=True))

    def map(
        self, calls: Iterable[Call[T]], *, concurrency: int = 64, **arguments: Unpack[RunArguments]
    ) -> Generator[Result[T], None, None]:
        """Run many programs, reading `calls` lazily and yielding in order. A failed item has an `error`."""
        return self._mapping(concurrency, arguments).results(calls, 0)

    def amap(
        self,
        calls: Iterable[Call[T]] | AsyncIterable[Call[T]],
        *,
        concurrency: int = 64,
        **arguments: Unpack[RunArguments],
    ) -> AsyncGenerator[Result[T], None]:
        """As `map`, with async bodies on the caller's event loop."""
        return self._mapping(concurrency, arguments).aresults(calls)

    def state(self, **arguments: Unpack[RunArguments]) -> StateContext:
        """A state outside any program, for chats and notebooks: enter it by `with` or `async with`."""
        return StateContext(self._backend, RunSettings.of(arguments, trace=False))

    def stats(self) -> Stats:
        return self._backend.stats()

    def close(self) -> None:
        """Cancel what is running, and let go of the back end."""
        self._backend.close()

    def _mapping(self, concurrency: int, arguments: RunArguments) -> MapRunner[Any]:
        if not isinstance(concurrency, int) or concurrency < 1:
            raise InputError(f"concurrency must be a whole number of at least 1, not {concurrency!r}")
        return MapRunner(self._backend, RunSettings.of(arguments), concurrency)
