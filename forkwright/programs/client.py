"""`Client`, which runs programs on a local or a remote backend."""

from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterable
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

from forkwright.programs.results import Event, Result
from forkwright.programs.running import streaming
from forkwright.programs.running.execution import Execution, StateContext
from forkwright.programs.running.mapping import MapRunner
from forkwright.programs.session.saved import FilePath, StateFile
from forkwright.programs.session.settings import RunArguments, RunSettings
from forkwright.programs.session.threads import in_thread
from forkwright.programs.state import Call
from forkwright.protocol.backend import Backend
from forkwright.protocol.errors import InputError
from forkwright.protocol.events import Stats

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

T = TypeVar("T")


class Client:
    """Runs programs on a backend. It is the base class of `Runtime`, and what `connect` returns.

    It is safe to share between threads, and concurrent programs share batches and KV pages. As a context
    manager, plain or async, it closes on exit.
    """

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
        """Run a program and return its `Result`. Its KV pages are released however it ends.

        The program's exception is raised, and so is the failure of a model call that it never read.

        Args:
            call: A program with its arguments, such as `summarize(text)`.
            **arguments: Sampling defaults for each `gen`, and these options: `timeout` in seconds, after
                which `DeadlineError` is raised; `adapter`, a LoRA adapter; `priority`, where lower goes
                first; and `cache_salt`, which limits prefix caching to programs with the same salt.
        """
        return Execution(self._backend, call, RunSettings.of(arguments)).run()

    async def arun(self, call: Call[T], **arguments: Unpack[RunArguments]) -> Result[T]:
        """The awaitable form of `run`. An async body runs on the caller's event loop."""
        return await Execution(self._backend, call, RunSettings.of(arguments)).arun()

    def stream(self, call: Call[Any], **arguments: Unpack[RunArguments]) -> Generator[Event, None, None]:
        """Run a program, yielding each `Event` as it happens and the `Result` last.

        It takes the arguments of `run`. Closing the generator cancels the program.
        """
        return streaming.stream(self._backend, call, RunSettings.of(arguments, stream=True))

    def astream(self, call: Call[Any], **arguments: Unpack[RunArguments]) -> AsyncGenerator[Event, None]:
        """The async form of `stream`."""
        return streaming.astream(self._backend, call, RunSettings.of(arguments, stream=True))

    def map(
        self, calls: Iterable[Call[T]], *, concurrency: int = 64, **arguments: Unpack[RunArguments]
    ) -> Generator[Result[T], None, None]:
        """Run many programs, and yield their results in order.

        A program that fails does not raise: its `Result` has an `error`.

        Args:
            calls: Programs with their arguments. They are read lazily.
            concurrency: The most programs that run at once.
            **arguments: As for `run`. They apply to each program separately.
        """
        return self._mapping(concurrency, arguments).results(calls, 0)

    def amap(
        self,
        calls: Iterable[Call[T]] | AsyncIterable[Call[T]],
        *,
        concurrency: int = 64,
        **arguments: Unpack[RunArguments],
    ) -> AsyncGenerator[Result[T], None]:
        """The async form of `map`. `calls` may be an async iterable."""
        return self._mapping(concurrency, arguments).aresults(calls)

    def state(self, *, saved: FilePath | None = None, **arguments: Unpack[RunArguments]) -> StateContext:
        """Open a `State` outside any program, for chats and notebooks.

        Enter it by `with` or `async with`. It takes the keyword arguments of `run`.

        Args:
            saved: A file from `State.save`, whose context and variables the state starts with. If it was
                saved with another model, entering raises `ModelError`.
        """
        file = None if saved is None else StateFile.read(saved)
        return StateContext(self._backend, RunSettings.of(arguments, trace=False), file)

    def embed(self, texts: Iterable[str], *, truncate: bool = False) -> "NDArray[np.float32]":
        """Return a row of the embedding model's features for each text.

        A text that is longer than that model takes raises `ContextLengthError`, unless `truncate` is set.
        """
        with self.state() as state:
            return state.embed(texts, truncate=truncate)

    def stats(self) -> Stats:
        """Return the engine's current `Stats`."""
        return self._backend.stats()

    def close(self) -> None:
        """Cancel the running programs and release the backend. Calling it again does nothing."""
        self._backend.close()

    def _mapping(self, concurrency: int, arguments: RunArguments) -> MapRunner[Any]:
        if not isinstance(concurrency, int) or concurrency < 1:
            raise InputError(f"concurrency must be a whole number of at least 1, not {concurrency!r}")
        return MapRunner(self._backend, RunSettings.of(arguments), concurrency)
