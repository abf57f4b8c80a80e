"""The in-process target: runs each script as a Forkwright program."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import forkwright as fw
from forkwright.cli.bench.figures import Timing
from forkwright.cli.bench.workloads import SAMPLING, BenchRequest, Script

Timings = dict[str | None, Timing]


class InProcess:
    name = "forkwright"

    def __init__(self, model: str, options: dict[str, Any]) -> None:
        self._runtime = fw.Runtime(model, **options)

    def run(self, scripts: list[Script]) -> list[Timing] | None:
        with ThreadPoolExecutor(len(scripts)) as pool:
            return [timing for timings in pool.map(self._time_script, scripts) for timing in timings]

    def close(self) -> None:
        self._runtime.close()

    def _time_script(self, script: Script) -> list[Timing]:
        timings: Timings = {}
        for event in self._runtime.stream(_script_program(script, timings), logprobs=False):
            if event.kind == "text":
                timings[event.name].mark()
        return list(timings.values())


@fw.program
def _script_program(s: fw.State, script: Script, timings: Timings) -> None:
    if script.system:
        s += fw.system(script.system)
    for number, stage in enumerate(script.stages):
        names = [f"{number}.{index}" for index in range(len(stage))]
        branches = s.fork(len(stage)) if len(stage) > 1 else [s]
        for branch, name, request in zip(branches, names, stage, strict=True):
            timings[name] = Timing()
            _send(branch, name, request)
        for branch, name in zip(branches, names, strict=True):
            details = branch.details(name)
            timings[name].prompt_tokens = details.usage.prompt_tokens
            timings[name].output_tokens = details.usage.generated_tokens
            if branch is not s:
                s += f"\n{details.text}"


def _send(s: fw.State, name: str, request: BenchRequest) -> None:
    if request.schema:
        s += fw.user(request.text)
        s += fw.assistant(fw.gen(name, schema=request.schema, max_tokens=request.max_tokens, temperature=0))
    else:
        s += request.text + fw.gen(name, max_tokens=request.max_tokens, **SAMPLING)
