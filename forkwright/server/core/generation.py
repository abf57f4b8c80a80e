"""Generates `n` choices for each prompt of a request, as the branches of one session."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from forkwright.protocol.backend import Backend
from forkwright.protocol.events import Delta, Details, Done, Started, Usage
from forkwright.protocol.operations import Edit, Fork, Generate, Operation, SessionOptions
from forkwright.server.core.session import AsyncSession, Progress


@dataclass(frozen=True)
class GenerationRequest:
    prompts: Sequence[Sequence[Edit]]
    n: int
    """Choices for each prompt. They are forks, so they share the prompt's KV cache."""
    generate: Generate
    options: SessionOptions

    @property
    def choice_count(self) -> int:
        return len(self.prompts) * self.n

    def operations(self) -> Iterator[Operation]:
        """The session's operations. A choice's index is also its state's number and its `Generate`'s id."""
        n, count = self.n, self.choice_count
        if count > n:
            yield Fork(0, tuple(range(n, count, n)))
        for first, edits in zip(range(0, count, n), self.prompts, strict=True):
            yield from (replace(edit, state=first) for edit in edits)
            if n > 1:
                yield Fork(first, tuple(range(first + 1, first + n)))
            yield from (replace(self.generate, state=index, id=index) for index in range(first, first + n))


class RunningChoices:
    """Starts a `GenerationRequest` and collects its output. The failure of any choice is raised."""

    def __init__(self, backend: Backend, request: GenerationRequest) -> None:
        self._request = request
        self._session = AsyncSession(backend, request.options, list(request.operations()))
        self._buffered: deque[Progress] = deque()
        self._finished: dict[int, Details] = {}

    @property
    def is_finished(self) -> bool:
        return len(self._finished) == self._request.choice_count

    async def wait_until_started(self) -> None:
        """Waits until every choice is validated and its grammar compiled. Call it first, when streaming."""
        for _ in range(self._request.choice_count):
            while not isinstance(progress := await self._session.next(), Started):
                self._buffered.append(progress)

    async def next_output(self) -> tuple[int, Delta | Details]:
        """A choice's index, with its next delta or, once it has finished, its result."""
        progress = self._buffered.popleft() if self._buffered else await self._session.next()
        if isinstance(progress, Delta):
            return progress.id, progress
        assert isinstance(progress, Done)
        assert isinstance(progress.outcome, Details)
        self._finished[progress.id] = progress.outcome
        return progress.id, progress.outcome

    async def results(self) -> list[Details]:
        """Waits for every choice to finish, and returns them by index."""
        while not self.is_finished:
            await self.next_output()
        return [details for _, details in sorted(self._finished.items())]

    def usage(self) -> Usage:
        """Total usage, once all choices have finished.

        Each prompt counts once, with the cache hit of the choice that reached it first, which is the lowest.
        """
        usages, n = [details.usage for _, details in sorted(self._finished.items())], self._request.n
        by_prompt = [usages[first : first + n] for first in range(0, len(usages), n)]
        return replace(
            sum(usages, Usage()),
            prompt_tokens=sum(group[0].prompt_tokens for group in by_prompt),
            cached_tokens=sum(min(usage.cached_tokens for usage in group) for group in by_prompt),
        )

    def close(self) -> None:
        """Ends the session, which cancels any unfinished choices."""
        self._session.close()
