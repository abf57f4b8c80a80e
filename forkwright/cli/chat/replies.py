"""Streams one reply to the terminal."""

import asyncio
import time
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

import forkwright as fw
from forkwright.cli.chat.terminal import Terminal
from forkwright.programs.client import Client
from forkwright.programs.session.settings import RunSettings
from forkwright.protocol.transcript import Text, Transcript, Turn


@fw.program
async def _reply(s: fw.State, transcript: Transcript, agent: Any) -> Transcript:
    s._restore(transcript)
    s += agent
    await s.get("reply")
    return (await s._asnapshot()).transcript


@dataclass
class _Progress:
    started: float = field(default_factory=time.perf_counter)
    first_output: float | None = None
    text: str = ""


@dataclass
class Responder:
    client: Client
    terminal: Terminal
    tools: list[fw.Tool[..., Any]]
    sampling: dict[str, Any]
    schema: Any

    def __post_init__(self) -> None:
        RunSettings.of(self.sampling)

    def answer(self, transcript: Transcript, attempt: int = 0) -> Transcript:
        """The transcript with a reply. If Ctrl-C stops it, that is the text so far."""
        progress, seed = _Progress(), self.sampling["seed"]
        sampling = self.sampling | {"seed": None if seed is None else seed + attempt}
        try:
            return asyncio.run(self._stream(transcript, sampling, progress))
        except KeyboardInterrupt:
            if not self.terminal.is_interactive:
                raise
            self.terminal.note("Stopped.")
            return transcript.add(Turn("assistant", (Text(progress.text),)))

    async def _stream(
        self, transcript: Transcript, sampling: dict[str, Any], progress: _Progress
    ) -> Transcript:
        agent = fw.agent("reply", self.tools, schema=self.schema, approve=self.terminal.approve)
        async with aclosing(self.client.astream(_reply(transcript, agent), **sampling)) as events:
            async for event in events:
                self._show(event, progress)
        assert isinstance(event, fw.Result)
        self.terminal.note(_summary(event.details("reply"), progress))
        answered: Transcript = event.value
        return answered

    def _show(self, event: fw.Event, progress: _Progress) -> None:
        progress.first_output = progress.first_output or time.perf_counter()
        if event.kind == "text":
            progress.text += event.text
            self.terminal.reply(event.text)
        elif event.kind == "reasoning":
            self.terminal.reasoning(event.text)
        elif event.kind == "tool":
            progress.text = ""
            self.terminal.tool_result(event.value)


def _summary(details: fw.Details, progress: _Progress) -> str:
    usage, now = details.usage, time.perf_counter()
    first_output = progress.first_output or now
    parts = [
        f"{usage.prompt_tokens:,} tokens in, {usage.cached_tokens:,} cached",
        f"{usage.generated_tokens:,} out",
        f"first in {first_output - progress.started:.1f} s",
    ]
    # Waiting for tools would count as the model's time.
    if usage.generated_tokens > 4 and len(details.steps) == 1:
        parts.append(f"{(usage.generated_tokens - 1) / (now - first_output):,.0f} tokens/s")
    if details.finish_reason == "length":
        parts.append("cut off by --max-tokens")
    return " · ".join(parts)
