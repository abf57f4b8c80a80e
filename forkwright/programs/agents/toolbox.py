"""Runs one step's tool calls concurrently. A tool's failure becomes an error message for the model."""

import json
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any

from msgspec.structs import replace

from forkwright.programs.agents.callbacks import Callbacks
from forkwright.programs.schemas.data import to_data
from forkwright.programs.tools import Tool
from forkwright.protocol.events import ToolRun
from forkwright.protocol.tools import ToolCall

Approver = Callable[[ToolRun], Any]


class Toolbox:
    def __init__(
        self, tools: dict[str, Tool[..., Any]], approve: Approver | None, timeout: float | None
    ) -> None:
        self.callbacks = Callbacks()
        self._tools = tools
        self._approve = approve
        self._timeout = timeout

    def approve_calls(self, calls: Sequence[ToolCall]) -> list[ToolRun]:
        """Call `approve` serially, since it may prompt a person. If it raises, the agent fails."""
        runs = [ToolRun(call.id, call.name, json.loads(call.arguments)) for call in calls]
        return [
            run if self._is_approved(run) else replace(run, error="The call was not approved") for run in runs
        ]

    def run_calls(self, runs: Sequence[ToolRun]) -> list[ToolRun]:
        started = time.perf_counter()
        ends: dict[Future[Any], float] = {}
        futures = {index: self._start(run) for index, run in enumerate(runs) if not run.error}
        for future in futures.values():
            future.add_done_callback(lambda done: ends.setdefault(done, time.perf_counter()))
        wait(futures.values(), self._timeout)
        finished = list(runs)
        for index, future in futures.items():
            seconds = ends.get(future, time.perf_counter()) - started
            finished[index] = replace(runs[index], seconds=seconds, **self._outcome(future))
        return finished

    def _is_approved(self, run: ToolRun) -> bool:
        approve = self._approve
        return approve is None or bool(self.callbacks.start(lambda: approve(run), None).result())

    def _start(self, run: ToolRun) -> Future[Any]:
        return self.callbacks.start(lambda: self._tools[run.name]._with(run.arguments)(), self._timeout)

    def _outcome(self, future: Future[Any]) -> dict[str, str]:
        error = future.exception() if future.done() else TimeoutError()
        if isinstance(error, TimeoutError) and not str(error) and self._timeout:
            return {"error": f"The tool timed out after {self._timeout:g} s"}
        if error:
            return {"error": _unicode(f"{type(error).__name__}: {error}")}
        return {"result": _unicode(_as_text(future.result()))}


def _as_text(result: object) -> str:
    try:
        return result if isinstance(result, str) else json.dumps(to_data(result), ensure_ascii=False)
    except Exception:
        return str(result)


def _unicode(text: str) -> str:
    """Replace lone surrogates, which file names and database rows may hold and tokenizers reject."""
    return text.encode(errors="replace").decode()
