"""One run of one program, from opening its session to the release of its last page."""

import asyncio
import threading
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack
from typing import Any, Generic, TypeVar, cast

from forkwright.programs.isolation import isolated
from forkwright.programs.results import Result
from forkwright.programs.session.branch import BranchHandle
from forkwright.programs.session.client_session import ClientSession, ProgressCallback
from forkwright.programs.session.saved import StateFile
from forkwright.programs.session.settings import RunSettings
from forkwright.programs.session.threads import spawn, wait_done
from forkwright.programs.state import Call, State, checked
from forkwright.protocol.backend import Backend
from forkwright.protocol.errors import CancelledError, DeadlineError

T = TypeVar("T")


class SessionScope:
    """A session with its trunk state and its deadline."""

    def __init__(
        self, backend: Backend, settings: RunSettings, on_progress: ProgressCallback | None = None
    ) -> None:
        self.session = ClientSession(backend, settings.session, on_progress)
        self.trunk = BranchHandle(self.session)
        self.state = State(self.trunk)
        self._timer: threading.Timer | None = None
        if settings.timeout is not None:
            error = DeadlineError(f"The program ran past its timeout of {settings.timeout:g} s")
            self._timer = threading.Timer(settings.timeout, self.session.close, [error])
            self._timer.daemon = True
            self._timer.start()

    def cancel(self) -> None:
        self.session.close(CancelledError("The program was cancelled"))

    def end(self) -> None:
        """Close the session, and wait until its pages are released."""
        if not self.session.is_inherited:
            self._close()
            self.session.ended.result()

    async def aend(self) -> None:
        if not self.session.is_inherited:
            self._close()
            await wait_done(self.session.ended)

    async def araise_unread(self) -> None:
        """Wait for the unread results, and raise the first failure among them."""
        for future in self.trunk.unread.outstanding():
            await wait_done(future)
        self.trunk.unread.raise_unread()

    def _close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self.session.close()


class StateContext:
    """A context manager, plain or async, that opens a session and yields its trunk `State`."""

    def __init__(self, backend: Backend, settings: RunSettings, saved: StateFile | None = None) -> None:
        self._backend = backend
        self._settings = settings
        self._saved = saved

    def __enter__(self) -> State:
        with ExitStack() as undo:
            state = self._open(undo)
            if self._saved:
                state._snapshot()  # A refused state fails here, and not at its first use.
            undo.pop_all()
        return state

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            if failure is None and not self._scope.session.is_inherited:
                self._scope.trunk.unread.raise_unread()
        finally:
            self._scope.end()

    async def __aenter__(self) -> State:
        with ExitStack() as undo:
            state = self._open(undo)
            if self._saved:
                await state._asnapshot()
            undo.pop_all()
        return state

    async def __aexit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            if failure is None and not self._scope.session.is_inherited:
                await self._scope.araise_unread()
        finally:
            await self._scope.aend()

    def _open(self, undo: ExitStack) -> State:
        scope = self._scope = SessionScope(self._backend, self._settings)
        undo.callback(scope.end)
        return State(scope.trunk, self._saved.restore(scope.trunk)) if self._saved else scope.state


class Execution(SessionScope, Generic[T]):
    """One run of a `Call`, in a session of its own."""

    def __init__(
        self,
        backend: Backend,
        call: Call[T],
        settings: RunSettings,
        on_progress: ProgressCallback | None = None,
    ) -> None:
        self._call = checked(call)
        super().__init__(backend, settings, on_progress)

    def run(self, *, detached: bool = False) -> Result[T]:
        """Run the program and return its result.

        The body runs on this thread, unless `detached` or a timeout requires that it can be abandoned.
        """
        try:
            value = self._run_detached() if detached or self._timer else self._run_body()
        finally:
            self.end()
        return self._result(value)

    async def arun(self) -> Result[T]:
        body = asyncio.create_task(self._arun_body())
        aborted = asyncio.wrap_future(self.session.aborted)
        either: list[asyncio.Future[Any]] = [body, aborted]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            with isolated():  # The body may have cancelled its own task.
                value = body.result() if body.done() else self._raise_abort()
        finally:
            body.cancel()
            aborted.cancel()
            await self.aend()
        return self._result(value)

    def attempt(self) -> Result[T]:
        """As `run`, with a failure returned instead of raised."""
        try:
            with isolated():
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
        self.trunk.unread.raise_unread()
        return value

    async def _arun_body(self) -> T:
        with isolated():
            value = await self._call._arun(self.state)
        await self.araise_unread()
        return value

    def _run_detached(self) -> T:
        body = spawn(self._run_body)
        either: list[Future[Any]] = [body, self.session.aborted]
        wait(either, return_when=FIRST_COMPLETED)
        return body.result() if body.done() else self._raise_abort()

    def _raise_abort(self) -> T:
        raise self.session.aborted.result()

    def _result(self, value: T, error: Exception | None = None) -> Result[T]:
        usage, name = self.session.ended.result(), getattr(self._call._body, "__name__", "program")
        return Result(value=value, usage=usage, error=error, _state=self.state, _program=name)
