"""Runs a request's choices as the branches of one session, and answers with them whole or as a stream."""

import secrets
import time
from collections import deque
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any, Protocol

from msgspec.structs import replace
from starlette.responses import Response

from forkwright.protocol.events import Delta, Details, Done, Started
from forkwright.protocol.operations import Edit, Fork, Generate, Operation
from forkwright.server.core.session import AsyncSession, Progress
from forkwright.server.errors import bad_parameter
from forkwright.server.openai.parameters import Shared
from forkwright.server.service import Service
from forkwright.server.wire import EventStream, event, json_response

Json = dict[str, Any]


class Format(Protocol):
    """How a route writes a choice, which is known by its index."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def whole(self, index: int, details: Details) -> Json: ...

    def pieces(self, index: int, delta: Delta) -> Iterator[Json]: ...

    def last_pieces(self, index: int, details: Details) -> Iterator[Json]: ...


@dataclass(frozen=True)
class GenerationRequest:
    """Each prompt gets `n` choices. A choice's index is also the number of its state and of its request."""

    prompts: Sequence[Sequence[Edit]]
    generate: Generate
    shared: Shared

    @property
    def count(self) -> int:
        return len(self.prompts) * self.shared.n

    def operations(self) -> Iterator[Operation]:
        n = self.shared.n
        if self.count > n:
            yield Fork(0, tuple(range(n, self.count, n)))
        for first, edits in zip(range(0, self.count, n), self.prompts, strict=True):
            yield from (replace(edit, state=first) for edit in edits)
            if n > 1:
                yield Fork(first, tuple(range(first + 1, first + n)))
            yield from (replace(self.generate, state=index, id=index) for index in range(first, first + n))


def check_fan_out(service: Service, prompts: int, n: int) -> None:
    if prompts * n > (limit := service.limits.max_fan_out):
        name = "prompt" if prompts > limit else "n"
        raise bad_parameter(name, f"asks for {prompts * n} choices in all, but the limit is {limit}")


async def answer(service: Service, order: GenerationRequest, form: Format) -> Response:
    exchange = AsyncSession(service.backend, order.shared.session_options(service), list(order.operations()))
    choices = _Choices(order.shared.model or service.model, order, form, exchange)
    with ExitStack() as stack:
        stack.enter_context(closing(exchange))
        if not order.shared.stream:
            return json_response(await choices.whole())
        early = await choices.until_started()
        return EventStream(choices.stream(early), stack.pop_all().close)


class _Choices:
    def __init__(self, model: str, order: GenerationRequest, form: Format, exchange: AsyncSession) -> None:
        self._order = order
        self._form = form
        self._exchange = exchange
        self._finished: dict[int, Details] = {}
        self._heading = {
            "id": f"{form.id_prefix}-{secrets.token_hex(16)}",
            "object": form.chunk_object if order.shared.stream else form.whole_object,
            "created": int(time.time()),
            "model": model,
        }

    async def whole(self) -> Json:
        while len(self._finished) < self._order.count:
            self._finish(await self._exchange.next())
        choices = [self._form.whole(index, details) for index, details in sorted(self._finished.items())]
        return self._heading | {"choices": choices, "usage": self._usage()}

    async def until_started(self) -> list[Progress]:
        """A refusal needs its status, so the headers wait until every choice is valid and compiled."""
        early: list[Progress] = []
        for _ in range(self._order.count):
            while not isinstance(progress := await self._exchange.next(), Started):
                early.append(progress)
        return early

    async def stream(self, early: list[Progress]) -> AsyncGenerator[bytes, None]:
        waiting = deque(early)
        while len(self._finished) < self._order.count:
            if chunk := self._chunk(waiting.popleft() if waiting else await self._exchange.next()):
                yield chunk
        if (options := self._order.shared.stream_options) and options.include_usage:
            yield event(self._heading | {"choices": [], "usage": self._usage()})
        yield b"data: [DONE]\n\n"

    def _chunk(self, progress: Progress) -> bytes:
        if isinstance(progress, Delta):
            pieces = self._form.pieces(progress.id, progress)
        else:
            pieces = self._form.last_pieces(progress.id, self._finish(progress))
        return b"".join([event(self._heading | {"choices": [piece]}) for piece in pieces])

    def _finish(self, done: Progress) -> Details:
        assert isinstance(done, Done)
        assert isinstance(done.outcome, Details)
        self._finished[done.id] = done.outcome
        return done.outcome

    def _usage(self) -> Json:
        """A prompt counts once, and is only as cached as it was for the choice that reached it first."""
        usages, n = [details.usage for _, details in sorted(self._finished.items())], self._order.shared.n
        by_prompt = [usages[first : first + n] for first in range(0, len(usages), n)]
        prompt_tokens = sum(group[0].prompt_tokens for group in by_prompt)
        cached_tokens = sum(min(usage.cached_tokens for usage in group) for group in by_prompt)
        completion_tokens = sum(usage.generated_tokens for usage in usages)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }
