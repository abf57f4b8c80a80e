"""Running a program as a stream of events."""

import asyncio
from collections.abc import AsyncGenerator, Generator
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from forkwright.programs.results import Event
from forkwright.programs.running.execution import Execution
from forkwright.programs.schemas.partial import partial_value
from forkwright.programs.session.client_session import PendingResult, Progress
from forkwright.programs.session.settings import RunSettings
from forkwright.programs.session.threads import spawn
from forkwright.programs.state import Call
from forkwright.protocol.backend import Backend
from forkwright.protocol.events import ToolRun

News = tuple[PendingResult, Progress]


class EventBuilder:
    """Makes events of the link's news. It runs where the stream is read, since parsing takes time."""

    def __init__(self) -> None:
        self._texts: dict[PendingResult, str] = {}

    def tell(self, reply: PendingResult, progress: Progress) -> list[Event]:
        if progress is None:
            return self._end(reply)
        if isinstance(progress, ToolRun):
            self._texts.pop(reply, None)  # What came before the call was no part of the answer.
            return [Event(kind="tool", branch=reply.path, name=reply.name, value=progress)]
        thought = Event(kind="reasoning", branch=reply.path, name=reply.name, text=progress.reasoning)
        return ([thought] if thought.text else []) + self._text(reply, progress.text)

    def _end(self, reply: PendingResult) -> list[Event]:
        told = len(self._texts.get(reply, ""))
        events = self._text(reply, reply.future.result().text[told:])
        self._texts.pop(reply, None)
        if reply.has_value():
            events.append(Event(kind="value", branch=reply.path, name=reply.name, value=reply.value()))
        return events

    def _text(self, reply: PendingResult, text: str) -> list[Event]:
        if not text:
            return []
        so_far = self._texts[reply] = self._texts.get(reply, "") + text
        value = partial_value(so_far, reply.shape.annotation) if reply.shape else None
        return [Event(kind="text", branch=reply.path, name=reply.name, text=text, value=value)]


def stream(backend: Backend, call: Call[Any], settings: RunSettings) -> Generator[Event, None, None]:
    news: SimpleQueue[News | None] = SimpleQueue()
    execution = Execution(backend, call, settings, lambda *item: news.put(item))
    try:
        running = spawn(lambda: execution.run(detached=True))
        running.add_done_callback(lambda _: news.put(None))
        narrator = EventBuilder()
        while item := news.get():
            yield from narrator.tell(*item)
        yield running.result()
    finally:
        execution.cancel()
        execution.end()


async def astream(backend: Backend, call: Call[Any], settings: RunSettings) -> AsyncGenerator[Event, None]:
    loop = asyncio.get_running_loop()
    news: asyncio.Queue[News | None] = asyncio.Queue()

    def watch(reply: PendingResult, progress: Progress) -> None:
        with suppress(RuntimeError):  # The reader's loop has closed.
            loop.call_soon_threadsafe(news.put_nowait, (reply, progress))

    execution = Execution(backend, call, settings, watch)
    running = asyncio.create_task(execution.arun())
    running.add_done_callback(lambda _: news.put_nowait(None))
    try:
        narrator = EventBuilder()
        while item := await news.get():
            for event in narrator.tell(*item):
                yield event
        yield running.result()
    finally:
        execution.cancel()
        await asyncio.gather(running, return_exceptions=True)
