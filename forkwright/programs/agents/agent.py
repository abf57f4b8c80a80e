"""The `agent` part, and the loop that runs it."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, Unpack

from msgspec.structs import replace

from forkwright.programs import parts
from forkwright.programs.agents.toolbox import Approver, Toolbox
from forkwright.programs.isolation import isolated
from forkwright.programs.session.branch import BranchHandle
from forkwright.programs.session.settings import check_seconds
from forkwright.programs.session.threads import spawn
from forkwright.programs.tools import Tool, by_name
from forkwright.protocol import operations as ops
from forkwright.protocol.errors import CancelledError, ConstraintError, ContextLengthError, InputError
from forkwright.protocol.events import AgentStep, Details, FieldDetails, ToolRun, Usage
from forkwright.protocol.sampling import SamplingArguments
from forkwright.protocol.tools import ReplyOptions

STEP_TOKENS = 2048
"""The default `max_tokens` of a step, so that a model that repeats itself cannot fill the context."""


@dataclass(frozen=True)
class Agent(parts.Part):
    step: parts.GenPart
    tools: dict[str, Tool[..., Any]]
    first_options: ReplyOptions
    max_steps: int
    approve: Approver | None
    tool_timeout: float | None

    def options_for(self, number: int) -> ReplyOptions:
        if number == self.max_steps:
            return replace(self.first_options, tool_choice="none")
        return self.first_options if number == 1 else replace(self.first_options, tool_choice="auto")


def agent(
    name: str | None = None,
    tools: Iterable[Callable[..., Any]] = (),
    *,
    schema: Any = None,
    max_steps: int = 8,
    approve: Approver | None = None,
    tool_timeout: float | None = 60.0,
    tool_choice: Literal["auto", "required"] = "auto",
    parallel_tool_calls: bool = True,
    reasoning_tokens: int | None = None,
    **sampling: Unpack[SamplingArguments],
) -> parts.Part:
    """A loop of assistant turns in which the model calls tools until it answers.

    A tool's exception, timeout or refusal is reported to the model, which may try again. The variable's
    `Details` list the `steps`.

    Args:
        name: The variable that receives the answer.
        tools: `Tool` objects or plain functions. They run in the program's process.
        schema: The answer's type, as for `gen`. Without it the answer is text.
        max_steps: The most turns. The last one permits only an answer.
        approve: A plain or async function that gets each `ToolRun` before it runs. A false result refuses it.
        tool_timeout: Seconds after which a tool call is reported as timed out, or None for no limit.
        tool_choice: "required" makes the first step call a tool.
        parallel_tool_calls: Whether a step may hold several tool calls.
        reasoning_tokens: The most reasoning tokens in each step. Zero turns reasoning off.
        **sampling: As for `gen`. `max_tokens` applies to each step, and is 2,048 by default.
    """
    if type(max_steps) is not int or max_steps < 1:
        raise InputError(f"max_steps must be a whole number of at least 1, not {max_steps!r}")
    if tool_choice not in ("auto", "required"):
        raise InputError(f"tool_choice must be 'auto' or 'required', not {tool_choice!r}")
    check_seconds("tool_timeout", tool_timeout)
    if approve is not None and not callable(approve):
        raise InputError(f"approve must be a function, not {approve!r:.60}")
    step = parts.gen(name, schema=schema, reasoning_tokens=reasoning_tokens, **sampling)
    assert isinstance(step, parts.GenPart)
    options = ReplyOptions(tool_choice, None, bool(parallel_tool_calls), reasoning_tokens)
    return Agent(step, by_name(tools), options, max_steps, approve, tool_timeout)


class AgentLoop:
    """Runs an agent in a thread, on a hidden branch that the program's state then adopts.

    So `s += agent` does not block: whatever the program adds next is queued behind the adoption.
    """

    def __init__(self, agent: Agent, handle: BranchHandle) -> None:
        self.result = handle.new_result(agent.step.name, value_type=agent.step.value_type)
        self._agent = agent
        self._session = handle.session
        self._toolbox = Toolbox(agent.tools, agent.approve, agent.tool_timeout)
        self._branch, self._rejoin = handle.hidden_branch()
        self._session.register_local(self.result, self._toolbox.callbacks.notify_blocking)
        spawn(self._run)

    def _run(self) -> None:
        outcome: Details | Exception
        try:
            with isolated():
                outcome = self._run_steps()
        except Exception as error:
            outcome = error
        self._rejoin()
        self._session.resolve(self.result, outcome)

    def _run_steps(self) -> Details:
        branch, steps, usage = self._branch, list[AgentStep](), Usage()
        fields: dict[str, FieldDetails] = {}
        branch.send(ops.DeclareTools(branch.number, tuple(tool._spec for tool in self._agent.tools.values())))
        while True:
            try:
                details = self._generate(self._agent.options_for(len(steps) + 1))
            except ContextLengthError as error:
                raise (_overflow(error, steps) if self._agent.tools else error) from None
            branch.send(ops.EndTurn(branch.number))
            usage += details.usage
            fields |= _renumbered(details, sum(len(step.calls) for step in steps))
            steps.append(AgentStep(details.text, details.reasoning, self._call_tools(details)))
            if not details.tool_calls:
                return replace(details, steps=steps, usage=usage, fields=fields)

    def _generate(self, options: ReplyOptions) -> Details:
        step, branch = self._agent.step, self._branch
        sampling = step.sampling
        if (budget := sampling.over(self._session.options.defaults).max_tokens) is None:
            sampling = replace(sampling, max_tokens=(budget := STEP_TOKENS))
        pending = branch.new_result(owner=self.result)
        request = ops.Generate(branch.number, pending.id, sampling, step.constraint, reply=options)
        branch.submit(request, pending)
        if error := pending.future.exception():
            self.result.cause = pending.cause
            if isinstance(error, ConstraintError) and error._is_context_full and self._agent.tools:
                raise ContextLengthError(str(error))
        details: Details = pending.future.result()
        if details.finish_reason == "length" and (written := details.usage.generated_tokens) < budget:
            raise ContextLengthError(f"The context ended {written} tokens into the answer")
        return details

    def _call_tools(self, details: Details) -> list[ToolRun]:
        approved = self._toolbox.approve_calls(details.tool_calls)
        if approved and (self._branch.is_closed or self._session.aborted.done()):
            raise CancelledError("The branch was closed")
        runs = self._toolbox.run_calls(approved)
        slowest = max((run.seconds for run in runs), default=0.0)
        for run in runs:
            self._session.record(self.result, run, seconds_ago=slowest - run.seconds)
            content = run.result if run.error is None else f"Error: {run.error}"
            self._branch.send(ops.AddMessage(self._branch.number, "tool", content, tool_call_id=run.id))
            self._session.notify(self.result, run)
        return runs


def _overflow(cause: ContextLengthError, steps: list[AgentStep]) -> ContextLengthError:
    message = f"The agent's context is full at step {len(steps) + 1}. {cause}"
    if runs := [run for step in steps for run in step.calls]:
        longest = max(runs, key=lambda run: len(run.result))
        message += f". Its longest tool result, from {longest.name!r}, has {len(longest.result)} characters"
    return ContextLengthError(message)


def _renumbered(details: Details, earlier_calls: int) -> dict[str, FieldDetails]:
    """A step's fields, with its calls numbered through the whole run."""
    if not details.tool_calls:
        return details.fields
    return {
        re.sub(r"\d+", lambda index: str(int(index[0]) + earlier_calls), pointer, count=1): each
        for pointer, each in details.fields.items()
    }
