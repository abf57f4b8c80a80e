"""`State`, a program's handle on its context, with `Forks` and `Call`.

The three share a module because each refers to the others.
"""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, cast, overload

from msgspec.structs import replace

from forkwright.programs import parts
from forkwright.programs.agents.agent import Agent, AgentLoop
from forkwright.programs.images import ImagePart
from forkwright.programs.isolation import isolated
from forkwright.programs.schemas.value_types import value_type_of
from forkwright.programs.session.branch import BranchHandle
from forkwright.programs.session.client_session import PendingResult
from forkwright.programs.session.embedding import embed
from forkwright.programs.session.saved import FilePath, StateFile
from forkwright.programs.session.threads import in_thread, run_coroutine, spawn, wait_done
from forkwright.protocol import operations as ops
from forkwright.protocol.errors import Error, InputError, UnknownVariableError
from forkwright.protocol.events import Context, Details, Saved
from forkwright.protocol.transcript import ModelIdentity, Transcript

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
Item = TypeVar("Item")


class State:
    """A program's context and the variables generated in it.

    `s += part` queues text, a turn or a model call, and returns at once. `s[name]` waits for a variable's
    value, and `name in s` tests whether the variable exists without waiting.

    A failed model call raises where its value is read. Calls queued behind it fail too. Once the program has
    caught the error, the state continues from before the failed call.
    """

    def __init__(self, handle: BranchHandle, variables: dict[str, PendingResult] | None = None) -> None:
        self._handle = handle
        self._variables = variables or {}

    def __iadd__(self, part: parts.Part | str) -> Self:
        for piece in _flatten(part, self._handle.in_own_turn):
            self._add(piece)
        return self

    def __getitem__(self, name: str) -> Any:
        """Wait for the latest value generated under `name`. An unknown name raises a `KeyError`."""
        pending = self._variable(name)
        with self._handle.reading(pending):
            return pending.value()

    def __contains__(self, name: str) -> bool:
        return name in self._variables

    async def get(self, name: str) -> Any:
        """The awaitable form of `s[name]`."""
        await wait_done(self._variable(name).future)
        return self[name]

    def details(self, name: str) -> Details:
        """Wait for the `Details` of a variable: its tokens, log-probabilities and finish reason."""
        self[name]
        details: Details = self._variable(name).future.result()
        return details

    async def adetails(self, name: str) -> Details:
        """The awaitable form of `details`."""
        await wait_done(self._variable(name).future)
        return self.details(name)

    def text(self) -> str:
        """Wait for the queued work, and return the context as text, with the chat template applied."""
        return self._context(self._describe()).text

    async def atext(self) -> str:
        """The awaitable form of `text`."""
        await wait_done((pending := self._describe()).future)
        return self._context(pending).text

    def messages(self) -> list[dict[str, Any]]:
        """Wait for the queued work, and return the turns as OpenAI-style messages."""
        return self._context(self._describe()).messages

    async def amessages(self) -> list[dict[str, Any]]:
        """The awaitable form of `messages`."""
        await wait_done((pending := self._describe()).future)
        return self._context(pending).messages

    def tokens_left(self) -> int:
        """Wait for the queued work, and return how many more tokens the context holds. It may be negative."""
        return self._context(self._describe(with_tokens=True)).tokens_left or 0

    def save(self, path: FilePath) -> None:
        """Wait for the queued work, and write the context and the variables to a file.

        `runtime.state(saved=path)` restores them, with the same token ids.
        """
        StateFile.of(self._snapshot(), self._variables).write(path)

    async def asave(self, path: FilePath) -> None:
        """The awaitable form of `save`."""
        saved, variables = await self._asnapshot(), dict(self._variables)
        await in_thread(lambda: StateFile.of(saved, variables).write(path))

    def embed(self, texts: Iterable[str], *, truncate: bool = False) -> NDArray[np.float32]:
        """As `Runtime.embed`, from inside a program. The context plays no part."""
        return embed(self._handle, texts, truncate)

    def set(self, name: str, details: Details, *, schema: Any = None) -> None:
        """Make a variable of a value that the program has worked out. The context does not change.

        Its value is `details.text`, which is parsed as by `gen` if there is a `schema`.
        """
        pending = self._handle.new_result(name, value_type=None if schema is None else value_type_of(schema))
        self._handle.session.complete(pending, details)
        self._track(pending)

    def system(self) -> AbstractContextManager[None]:
        """Keep a system turn open for the length of a `with` block."""
        return self._handle.turn("system")

    def user(self) -> AbstractContextManager[None]:
        """Keep a user turn open for the length of a `with` block."""
        return self._handle.turn("user")

    def assistant(self) -> AbstractContextManager[None]:
        """Keep an assistant turn open for the length of a `with` block. Forks inherit it."""
        return self._handle.turn("assistant")

    def call(self, call: Call[T]) -> T:
        """Run a sub-program on this context and return its value. Its variables are separate."""
        if checked(call)._is_async:
            self._handle.session.notify_blocking()
        return call._run(State(self._handle))

    async def acall(self, call: Call[T]) -> T:
        """The awaitable form of `call`."""
        with isolated():
            return await checked(call)._arun(State(self._handle))

    def fork(self, count: int) -> Forks:
        """Make `count` branches that start with this context and these variables.

        The branches share the context's KV pages, and can be forked in turn. Raises `InputError` unless
        `count` is from 0 to 4,096.
        """
        if not isinstance(count, int | Integral) or not 0 <= count <= ops.MAX_FORK_WIDTH:
            raise InputError(f"A fork may have up to {ops.MAX_FORK_WIDTH} branches, not {count!r}")
        return Forks([State(handle, dict(self._variables)) for handle in self._handle.fork(count)])

    def adopt(self, branch: State) -> None:
        """Continue from a branch's context, and take over its variables. Nothing is recomputed.

        Raises `InputError` if the branch belongs to another program.
        """
        if not isinstance(branch, State) or branch._handle.session is not self._handle.session:
            raise InputError(f"A state can adopt only a branch of its own program, not {branch!r:.60}")
        self._handle.adopt(branch._handle)
        self._variables |= branch._variables

    def close(self) -> None:
        """Cancel this branch and its forks, and free their pages. Finished values stay readable."""
        self._handle.close()

    def _add(self, part: parts.Part | str) -> None:
        handle = self._handle
        match part:
            case str():
                handle.send(ops.Append(handle.number, str.__str__(part)))
            case parts.TurnPart():
                if part.tools:
                    handle.send(ops.DeclareTools(handle.number, part.tools))
                with handle.turn(part.role):
                    self += parts.Parts(part.parts)
            case ImagePart():
                handle.send(ops.AppendImage(handle.number, part.image))
            case parts.MessagesPart():
                for message in part.messages:
                    handle.send(replace(message, state=handle.number))
            case parts.GenPart():
                pending = handle.new_result(part.name, value_type=part.value_type)
                fields = (part.sampling, part.constraint, part.on_budget, part.reply)
                request = ops.Generate(handle.number, pending.id, *fields, source=part.source)
                self._track(handle.submit(request, pending))
            case parts.SelectPart():
                pending = handle.new_result(part.name, value_type=part.value_type)
                selection = ops.Select(
                    handle.number, pending.id, part.options, part.terminator, part.descriptions
                )
                self._track(handle.submit(selection, pending))
            case Agent():
                self._track(AgentLoop(part, handle).result)

    def _track(self, pending: PendingResult) -> None:
        """Record a model call's result as unread, and as a variable if it has a name."""
        self._handle.unread.add(pending)
        if pending.name is not None:
            self._variables[pending.name] = pending

    def _variable(self, name: str) -> PendingResult:
        self._handle.session.check_process()
        if name not in self._variables:
            known = ", ".join(map(repr, self._variables)) or "none"
            raise UnknownVariableError(f"No variable is named {name!r}; this state has {known}")
        return self._variables[name]

    def _ask(self, request: Callable[[int, int], ops.Request]) -> PendingResult:
        pending = self._handle.new_result()
        return self._handle.submit(request(self._handle.number, pending.id), pending)

    def _snapshot(self) -> Saved:
        return cast(Saved, self._outcome(self._ask(ops.Save)))

    async def _asnapshot(self) -> Saved:
        await wait_done((pending := self._ask(ops.Save)).future)
        return cast(Saved, self._outcome(pending))

    def _restore(self, transcript: Transcript, model: ModelIdentity | None = None) -> None:
        self._handle.send(ops.Restore(self._handle.number, transcript, model))

    def _describe(self, with_tokens: bool = False) -> PendingResult:
        return self._ask(partial(ops.Describe, with_tokens=with_tokens))

    def _outcome(self, pending: PendingResult) -> Any:
        with self._handle.reading(pending):
            return pending.future.result()

    def _context(self, pending: PendingResult) -> Context:
        return cast(Context, self._outcome(pending))


class Forks(Sequence[State]):
    """The branches made by `State.fork`: a sequence of states whose model calls are batched together.

    `forks += part` adds the part to every branch. A slice is a `Forks` too.
    """

    def __init__(self, branches: list[State]) -> None:
        self._branches = branches

    def __len__(self) -> int:
        return len(self._branches)

    def __iter__(self) -> Iterator[State]:
        return iter(self._branches)

    @overload
    def __getitem__(self, index: int) -> State: ...
    @overload
    def __getitem__(self, index: slice) -> Forks: ...
    def __getitem__(self, index: int | slice) -> State | Forks:
        return Forks(self._branches[index]) if isinstance(index, slice) else self._branches[index]

    def __setitem__(self, index: int, branch: State) -> None:
        """Accept only the branch that is already there, so that `forks[0] += ...` works."""
        if branch is not self._branches[index]:
            raise InputError("A fork's branches cannot be replaced")

    def __iadd__(self, part: parts.Part | str) -> Self:
        """Add the same part to every branch."""
        for branch in self:
            branch += part
        return self

    def join(self, name: str, *, return_errors: bool = False) -> list[Any]:
        """Wait for the variable `name` of every branch, and return the values in order.

        The first failure is raised. With `return_errors=True`, each failure takes its value's place instead.
        """
        return _gather([partial(branch.__getitem__, name) for branch in self], return_errors)

    async def ajoin(self, name: str, *, return_errors: bool = False) -> list[Any]:
        """The awaitable form of `join`."""
        for branch in self:
            if name in branch:
                await wait_done(branch._variable(name).future)
        return self.join(name, return_errors=return_errors)

    def map(
        self, program: Callable[[Item], Call[T]], items: Iterable[Item], *, return_errors: bool = False
    ) -> list[T]:
        """Run `program(item)` on each branch concurrently, and return the values in order.

        Failures are handled as in `join`. Raises `InputError` unless there is one item for each branch.
        """
        running = [
            spawn(partial(isolated()(branch.call), call)) for branch, call in self._pair_calls(program, items)
        ]
        if running:
            self[0]._handle.session.notify_blocking()
        return _gather([future.result for future in running], return_errors)

    async def amap(
        self, program: Callable[[Item], Call[T]], items: Iterable[Item], *, return_errors: bool = False
    ) -> list[T]:
        """The awaitable form of `map`."""
        running = [
            asyncio.create_task(branch.acall(call)) for branch, call in self._pair_calls(program, items)
        ]
        await asyncio.gather(*running, return_exceptions=True)
        # A sub-program may have cancelled its own task.
        return _gather([isolated()(task.result) for task in running], return_errors)

    def first(self, test: Callable[[State], object]) -> State | None:
        """Return the lowest-numbered branch that passes `test`, or None, and close all the others.

        A branch that failed does not pass. If none passes and one failed, that failure is raised.
        """
        failures: list[Error] = []
        for branch in self:
            try:
                if test(branch):
                    return self._close_others(branch)
            except Error as error:
                failures.append(error)
            branch.close()
        return _raise_first_failure(failures)

    async def afirst(self, test: Callable[[State], object | Awaitable[object]]) -> State | None:
        """The awaitable form of `first`.

        `test` may be async. A plain test is called once its branch's variables have finished.
        """
        failures: list[Error] = []
        for branch in self:
            try:
                if await _passes(test, branch):
                    return self._close_others(branch)
            except Error as error:
                failures.append(error)
            branch.close()
        return _raise_first_failure(failures)

    def close(self) -> None:
        """Cancel every branch and free its pages. Finished values stay readable."""
        self._close_others(None)

    def _close_others(self, kept: State | None) -> State | None:
        for branch in self:
            if branch is not kept:
                branch.close()
        return kept

    def _pair_calls(
        self, program: Callable[[Item], Call[T]], items: Iterable[Item]
    ) -> list[tuple[State, Call[T]]]:
        calls = [checked(program(item)) for item in items]
        if len(calls) != len(self):
            raise InputError(f"map needs an item for each branch, but has {len(calls)} for {len(self)}")
        return list(zip(self, calls, strict=True))


@dataclass(frozen=True)
class Call(Generic[T_co]):
    """A program with its arguments bound, made by calling a `Program`.

    Nothing runs until it is passed to a runtime's `run`, `stream` or `map`, or to `State.call`.
    """

    _body: Callable[..., Any]
    _args: tuple[Any, ...]
    _kwargs: dict[str, Any]

    @property
    def _is_async(self) -> bool:
        return inspect.iscoroutinefunction(self._body)

    def _run(self, state: State) -> T_co:
        outcome = self._body(state, *self._args, **self._kwargs)
        return cast(T_co, run_coroutine(outcome) if inspect.iscoroutine(outcome) else outcome)

    async def _arun(self, state: State) -> T_co:
        if self._is_async:
            return cast(T_co, await self._body(state, *self._args, **self._kwargs))
        return await in_thread(lambda: self._run(state))


def checked(call: Call[T]) -> Call[T]:
    """Return `call` if it is a `Call`. The usual mistake is to pass the program without calling it."""
    given: Any = call
    if callable(given) and hasattr(given, "_body"):  # A `Program`, whose module imports this one.
        raise InputError(f"Call the program to bind its arguments: {given.__name__}(...)")
    if not isinstance(given, Call):
        raise InputError(f"Expected a call of an @fw.program, not {given!r:.60}")
    return call


def _flatten(part: object, in_turn: bool) -> list[parts.Part | str]:
    """Flatten nested parts. All are checked before any is sent, so a mistake leaves the context unchanged."""
    if isinstance(part, parts.Parts):
        return [piece for inner in part.parts for piece in _flatten(inner, in_turn)]
    if isinstance(part, parts.TurnPart):
        if in_turn:
            raise InputError(f"A {part.role} turn cannot begin inside another turn")
        _flatten(parts.Parts(part.parts), in_turn=True)
    if isinstance(part, parts.MessagesPart) and in_turn:
        raise InputError("Messages cannot be added inside a turn")
    if isinstance(part, Call):
        raise InputError("A sub-program is run with s.call(...), not added with +=")
    if not isinstance(part, parts.Part | str):
        raise InputError(
            f"A state takes text, a role or a model call, not {type(part).__name__}: {part!r:.60}"
        )
    return [part]


def _gather(readers: list[Callable[[], Any]], return_errors: bool) -> list[Any]:
    """Call every reader, even after one fails, so that no failure is raised again later as unread."""
    values, errors = [], []
    for read in readers:
        try:
            values.append(read())
        except Exception as error:
            values.append(error)
            errors.append(error)
    if errors and not return_errors:
        raise errors[0]
    return values


async def _passes(test: Callable[[State], object], branch: State) -> object:
    if not inspect.iscoroutinefunction(test):
        for name in list(branch._variables):
            await wait_done(branch._variable(name).future)
    passed = test(branch)
    return await passed if inspect.isawaitable(passed) else passed


def _raise_first_failure(failures: list[Error]) -> State | None:
    if failures:
        raise failures[0]
    return None
