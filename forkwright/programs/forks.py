"""The branches of a fork, and the ways to join them."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar, overload

from forkwright.programs import parts
from forkwright.programs.program import Call, checked
from forkwright.programs.session.branch import settled
from forkwright.programs.session.threads import spawn
from forkwright.protocol.errors import Error, InputError

if TYPE_CHECKING:
    from forkwright.programs.state import State

T = TypeVar("T")
Item = TypeVar("Item")


class Forks(Sequence["State"]):
    """The branches of one fork. Their model calls run in the same batch."""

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
        """Only so that `forks[0] += ...` works."""
        if branch is not self._branches[index]:
            raise InputError("A fork's branches cannot be replaced")

    def __iadd__(self, part: parts.Part | str) -> Self:
        """Add the same part to every branch."""
        for branch in self:
            branch += part
        return self

    def join(self, name: str, *, return_errors: bool = False) -> list[Any]:
        """Wait for a variable of each branch. The first failure is raised, unless `return_errors`."""
        return _gathered([partial(branch.__getitem__, name) for branch in self], return_errors)

    async def ajoin(self, name: str, *, return_errors: bool = False) -> list[Any]:
        for branch in self:
            if name in branch:
                await settled(branch._variable(name).future)
        return self.join(name, return_errors=return_errors)

    def map(
        self, program: Callable[[Item], Call[T]], items: Iterable[Item], *, return_errors: bool = False
    ) -> list[T]:
        """Run `program(item)` on every branch at once, and wait for the values."""
        running = [spawn(partial(branch.call, call)) for branch, call in self._paired(program, items)]
        if running:
            self[0]._handle.link.note_wait()
        return _gathered([future.result for future in running], return_errors)

    async def amap(
        self, program: Callable[[Item], Call[T]], items: Iterable[Item], *, return_errors: bool = False
    ) -> list[T]:
        running = [asyncio.create_task(branch.acall(call)) for branch, call in self._paired(program, items)]
        await asyncio.gather(*running, return_exceptions=True)
        return _gathered([task.result for task in running], return_errors)

    def first(self, test: Callable[[State], object]) -> State | None:
        """The lowest branch that passes `test`, or None; all the others are closed.

        A branch that failed does not pass. If none passes and one failed, that failure is raised.
        """
        failures: list[Error] = []
        for branch in self:
            try:
                if test(branch):
                    return self._keep(branch)
            except Error as error:
                failures.append(error)
            branch.close()
        return _nothing(failures)

    async def afirst(self, test: Callable[[State], object | Awaitable[object]]) -> State | None:
        """As `first`, with a test that may be async. A plain test is run once its branch is idle."""
        failures: list[Error] = []
        for branch in self:
            try:
                if await _passes(test, branch):
                    return self._keep(branch)
            except Error as error:
                failures.append(error)
            branch.close()
        return _nothing(failures)

    def close(self) -> None:
        """Close every branch."""
        self._keep(None)

    def _keep(self, kept: State | None) -> State | None:
        for branch in self:
            if branch is not kept:
                branch.close()
        return kept

    def _paired(
        self, program: Callable[[Item], Call[T]], items: Iterable[Item]
    ) -> list[tuple[State, Call[T]]]:
        calls = [checked(program(item)) for item in items]
        if len(calls) != len(self):
            raise InputError(f"map needs an item for each branch, but has {len(calls)} for {len(self)}")
        return list(zip(self, calls, strict=True))


def _gathered(readers: list[Callable[[], Any]], return_errors: bool) -> list[Any]:
    """Every reader is read even after a failure, so that a program that catches it has seen them all."""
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
        for reply in list(branch._variables.values()):
            await settled(reply.future)
    verdict = test(branch)
    return await verdict if inspect.isawaitable(verdict) else verdict


def _nothing(failures: list[Error]) -> State | None:
    if failures:
        raise failures[0]
    return None
