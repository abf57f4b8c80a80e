"""One run of one program, from opening its session to the release of its last page."""

import asyncio
import threading
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, Generic, TypeVar, cast

from forkwright.programs.results import Result
from forkwright.programs.session.branch import BranchHandle, settled
from forkwright.programs.session.client_session import ClientSession, Watcher
from forkwright.programs.session.settings import RunSettings
from forkwright.programs.session.threads import spawn
from forkwright.programs.state import Call, State, checked
from forkwright.protocol.backend import Backend
from forkwright.protocol.errors import CancelledError, DeadlineError

T = TypeVar("T")


class SessionScope:
    """A session with its trunk state and its deadline."""

    def __init__(self, backend: Backend, settings: RunSettings, watcher: Watcher | None = None) -> None:
        self.link = ClientSession(backend, settings.session, watcher)
        self.trunk = BranchHandle(self.link)
        self.state = State(self.trunk)
        self._timer: threading.Timer | None = None
        if settings.timeout is not None:
            late = DeadlineError(f"The program ran past its timeout of {settings.timeout:g} s")
            self._timer = threading.Timer(settings.timeout, self.link.close, [late])
            self._timer.daemon = True
            self._timer.start()

    def cancel(self) -> None:
        self.link.close(CancelledError("The program was cancelled"))

    def end(self) -> None:
        """Returns once the pages are free."""
        self._close()
        self.link.ended.result()

    async def aend(self) -> None:
        self._close()
        await settled(self.link.ended)

    async def settle(self) -> None:
        """Wait for the calls that nobody has read, and raise the first failure among them."""
        for future in self.trunk.ledger.outstanding():
            await settled(future)
        self.trunk.ledger.raise_unread()

    def _close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self.link.close()


class StateContext:
    """A state for the length of a `with` or an `async with` block."""

    def __init__(self, backend: Backend, settings: RunSettings) -> None:
        self._backend = backend
        self._settings = settings

    def __enter__(self) -> State:
        self._visit = SessionScope(self._backend, self._settings)
        return self._visit.state

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            if failure is None:
                self._visit.trunk.ledger.raise_unread()
        finally:
            self._visit.end()

    async def __aenter__(self) -> State:
        return self.__enter__()

    async def __aexit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            if failure is None:
                await self._visit.settle()
        finally:
            await self._visit.aend()


class Execution(SessionScope, Generic[T]):
    def __init__(
        self, backend: Backend, call: Call[T], settings: RunSettings, watcher: Watcher | None = None
    ) -> None:
        self._call = checked(call)
        super().__init__(backend, settings, watcher)

    def run(self, *, detached: bool = False) -> Result[T]:
        """The body runs on this thread, unless a deadline or a cancellation must be able to abandon it."""
        try:
            value = self._run_detached() if detached or self._timer else self._run_body()
        finally:
            self.end()
        return self._result(value)

    async def arun(self) -> Result[T]:
        body = asyncio.create_task(self._arun_body())
        aborted = asyncio.wrap_future(self.link.aborted)
        either: list[asyncio.Future[Any]] = [body, aborted]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            value = body.result() if body.done() else self._raise_abort()
        finally:
            body.cancel()
            aborted.cancel()
            await self.aend()
        return self._result(value)

    def attempt(self) -> Result[T]:
        """As `run`, with a failure returned instead of raised."""
        try:
            return self.run(detached=True)
        except Exception as error:
            return self._result(cast(T, None), error)

    async def aattempt(self) -> Result[T]:
        try:
            return await self.arun()
        except Exception as error:
            return self._result(cast(T, None), error)

    def _run_body(self) -> T:
        value = self._call._run(self.state)
        self.trunk.ledger.raise_unread()
        return value

    async def _arun_body(self) -> T:
        value = await self._call._arun(self.state)
        await self.settle()
        return value

    def _run_detached(self) -> T:
        body = spawn(self._run_body)
        either: list[Future[Any]] = [body, self.link.aborted]
        wait(either, return_when=FIRST_COMPLETED)
        return body.result() if body.done() else self._raise_abort()

    def _raise_abort(self) -> T:
        raise self.link.aborted.result()

    def _result(self, value: T, error: Exception | None = None) -> Result[T]:
        usage, name = self.link.ended.result(), getattr(self._call._body, "__name__", "program")
        return Result(value=value, usage=usage, error=error, _state=self.state, _program=name)
