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
from forkwright.programs.session.process import OwnerProcess
from forkwright.programs.session.settings import RunSettings
from forkwright.programs.session.threads import spawn
from forkwright.programs.state import Call
from forkwright.protocol.backend import Backend
from forkwright.protocol.events import ToolRun

Update = tuple[PendingResult, Progress]


class EventBuilder:
    """Turns a session's progress into `Event`s. Parsing is slow, so it runs on the reader's thread."""

    def __init__(self) -> None:
        self._texts: dict[PendingResult, str] = {}

    def build(self, pending: PendingResult, progress: Progress) -> list[Event]:
        if progress is None:
            return self._end(pending)
        if isinstance(progress, ToolRun):
            self._texts.pop(pending, None)  # Text before a tool call is not part of the answer.
            return [Event(kind="tool", branch=pending.path, name=pending.name, value=progress)]
        reasoning = Event(kind="reasoning", branch=pending.path, name=pending.name, text=progress.reasoning)
        return ([reasoning] if reasoning.text else []) + self._text(pending, progress.text)

    def _end(self, pending: PendingResult) -> list[Event]:
        streamed = len(self._texts.get(pending, ""))
        events = self._text(pending, pending.future.result().text[streamed:])
        self._texts.pop(pending, None)
        if pending.has_value():
            events.append(Event(kind="value", branch=pending.path, name=pending.name, value=pending.value()))
        return events

    def _text(self, pending: PendingResult, text: str) -> list[Event]:
        if not text:
            return []
        so_far = self._texts[pending] = self._texts.get(pending, "") + text
        value = partial_value(so_far, pending.value_type.annotation) if pending.value_type else None
        return [Event(kind="text", branch=pending.path, name=pending.name, text=text, value=value)]


def stream(backend: Backend, call: Call[Any], settings: RunSettings) -> Generator[Event, None, None]:
    process = OwnerProcess("A stream")
    updates: SimpleQueue[Update | None] = SimpleQueue()
    execution = Execution(backend, call, settings, lambda *item: updates.put(item))
    try:
        running = spawn(lambda: execution.run(detached=True))
        running.add_done_callback(lambda _: updates.put(None))
        builder = EventBuilder()
        while item := updates.get():
            yield from builder.build(*item)
            process.check()
        yield running.result()
    finally:
        execution.cancel()
        execution.end()


async def astream(backend: Backend, call: Call[Any], settings: RunSettings) -> AsyncGenerator[Event, None]:
    process, loop = OwnerProcess("A stream"), asyncio.get_running_loop()
    updates: asyncio.Queue[Update | None] = asyncio.Queue()

    def on_progress(pending: PendingResult, progress: Progress) -> None:
        with suppress(RuntimeError):  # The reader's loop has closed.
            loop.call_soon_threadsafe(updates.put_nowait, (pending, progress))

    execution = Execution(backend, call, settings, on_progress)
    running = asyncio.create_task(execution.arun())
    running.add_done_callback(lambda _: updates.put_nowait(None))
    try:
        builder = EventBuilder()
        while item := await updates.get():
            for event in builder.build(*item):
                yield event
            process.check()
        yield running.result()
    finally:
        execution.cancel()
        if process.is_current:
            await asyncio.gather(running, return_exceptions=True)
