"""Runs a compiled program by applying its recorded steps to a real `State`."""

import asyncio
import json
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from forkwright.programs import parts
from forkwright.programs.compiled.values import Completer, Values
from forkwright.programs.schemas.value_types import ValueType
from forkwright.programs.state import Call, State
from forkwright.protocol import compiled
from forkwright.protocol.errors import InputError
from forkwright.protocol.sampling import Sampling

_STEPS_PER_YIELD = 256


def replay(source: compiled.Compiled, arguments: dict[str, Any]) -> Call[Any]:
    """A call that runs `source`, which has passed `read_compiled`. `arguments` must be complete and valid."""
    return Call(_run, (source, arguments), {})


async def _run(s: State, source: compiled.Compiled, arguments: dict[str, Any]) -> Any:
    values = Values(arguments)
    await _Replay(s, values).execute(source.operations)
    return values.of(source.result)


def part_of(step: compiled.GenStep, completer: Completer, source: str | None = None) -> parts.Part:
    gen = parts.gen(
        step.name,
        schema=step.schema,
        regex=step.regex,
        grammar=step.grammar,
        source=source,
        on_budget=step.on_budget,
        reasoning_tokens=step.reasoning_tokens,
    )
    assert isinstance(gen, parts.GenPart)
    gen = replace(gen, sampling=Sampling.of(step.sampling))
    if not (step.typed and gen.value_type):
        return gen
    value_type = ValueType(
        gen.value_type.schema, decode=lambda text: completer.complete(json.loads(text), step.schema)
    )
    return replace(gen, value_type=value_type)


class _Replay:
    def __init__(self, trunk: State, values: Values) -> None:
        self._states = {0: trunk}
        self._turns: dict[int, AbstractContextManager[None]] = {}
        self._values = values
        self._completer = Completer()

    async def execute(self, steps: tuple[compiled.Step, ...]) -> None:
        for index, step in enumerate(steps, 1):
            if isinstance(step, compiled.TogetherStep):
                await self._together(step)
            elif isinstance(step, compiled.ReadStep):
                self._values.known[step.value] = await self._states[step.state].get(step.name)
            else:
                self._apply(step, self._states[step.state])
            if index % _STEPS_PER_YIELD == 0:  # Other requests share this event loop.
                await asyncio.sleep(0)

    async def _together(self, step: compiled.TogetherStep) -> None:
        for failure in await asyncio.gather(*map(self.execute, step.lanes), return_exceptions=True):
            if failure:
                raise failure

    def _apply(self, step: compiled.StateStep, state: State) -> None:
        match step:
            case compiled.AppendStep(text=text):
                state += self._values.text(text)
            case compiled.GenStep(source=source):
                state += part_of(step, self._completer, None if source is None else self._values.text(source))
            case compiled.SelectStep(options=options):
                texts = tuple(map(self._values.text, options))
                state += parts.SelectPart(step.name, texts, step.terminator, step.descriptions)
            case compiled.BeginStep() | compiled.EndStep():
                self._turn(step, state)
            case compiled.ForkStep(branches=branches):
                self._states.update(zip(branches, state.fork(len(branches)), strict=True))
            case compiled.EnterStep(inner=inner):
                self._states[inner] = State(state._handle)
            case compiled.AdoptStep(branch=branch):
                state.adopt(self._states[branch])
            case compiled.CloseStep():
                state.close()

    def _turn(self, step: compiled.BeginStep | compiled.EndStep, state: State) -> None:
        if isinstance(step, compiled.BeginStep):
            turn = {"system": state.system, "user": state.user, "assistant": state.assistant}[step.role]()
            turn.__enter__()
            self._turns[step.state] = turn
        elif step.state in self._turns:
            self._turns.pop(step.state).__exit__(None, None, None)
        else:
            raise InputError(f"Bad compiled program: state {step.state} ends a turn that it has not begun")
